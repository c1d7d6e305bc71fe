"""What the checks among ranks cost FLUX, each in a loop of its own.

torchrun --nproc-per-node 2 -m benchmarks.checks

Only the header needs a peer, so the first rank times the others alone. On a CPU the model is tiny.
"""

import functools

import torch
import torch.distributed as dist

import ringlet
from benchmarks.graphs import replayed
from benchmarks.sharded_weights import build
from ringlet.cli.bench.wall_time import race, seconds_for
from ringlet.parallel.mesh import Mesh, mesh_for
from ringlet.parallel.same_input import compare_digests, digests_of
from ringlet.parallel.same_weights import WeightWatch, describe_weights

_HEADERS, _ROUNDS = 1000, 5


def seconds_for_header(mesh: Mesh) -> float:
    assert mesh.agreement, "A header needs at least two ranks."
    check = functools.partial(mesh.agreement.check, mesh.header({"operation": "a forward"}))
    check()  # The ranks start together.
    return seconds_for(check, _HEADERS, torch.device("cpu"))


def seconds_for_model(device: torch.device, ranks: int) -> dict[str, float]:
    model, given = build("flux-1024" if device.type == "cuda" else "tiny", None, device)

    def compare_input() -> torch.Tensor:
        digests = digests_of(given)
        return compare_digests(lambda x: x.repeat(ranks, 1), digests, device, may_wait=False)

    checks = {
        "The input, without its collective": replayed(compare_input, device),
        "Looking for changes in the weights": WeightWatch(model).has_changed,
        "Summing the weights, to compare them": functools.partial(describe_weights, model),
    }
    return race(checks, device, _ROUNDS)


def main() -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    mesh = mesh_for(ringlet.ContextParallelConfig(ulysses_degree=dist.get_world_size()))
    times = {"The header": seconds_for_header(mesh)}
    if dist.get_rank() == 0:
        for name, seconds in (times | seconds_for_model(device, mesh.size)).items():
            print(f"{name}: {seconds * 1e3:.2f} ms")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main()
    dist.destroy_process_group()
