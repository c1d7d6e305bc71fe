"""A small model's gradients under context parallelism equal those on one device."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

import ringlet
from ringlet import ContextParallelConfig as Config
from tests.support import oracle
from tests.support.cases import noise


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.qkv, self.out = torch.nn.Linear(16, 3 * 3 * 8), torch.nn.Linear(3 * 8, 16)
        self.sinks = torch.nn.Parameter(torch.randn(3))

    def forward(self, x, sharding=None):
        local = x if sharding is None else sharding.split(x, 1)
        q, k, v = self.qkv(local).unflatten(2, (3, 3, 8)).unbind(2)
        if sharding is None:
            out, _ = oracle.attention(q, k, v, causal=True, sinks=self.sinks)
            return self.out(out.flatten(2))
        out = ringlet.attention(q, k, v, causal=True, sinks=self.sinks, sharding=sharding)
        return sharding.gather(self.out(out.flatten(2)), 1)


def assert_gradients(gradients, x, tolerance=1e-5):
    alone = Model().double()
    alone(x.double()).square().mean().backward()
    for actual, parameter in zip(gradients, alone.parameters(), strict=True):
        assert oracle.relative_error(actual, parameter.grad) < tolerance


def train(config, how, lengths):
    model, results = Model(), []
    step = torch.compile(model, fullgraph=True) if how == "compiled" else model
    for length in lengths:
        x, sharding = noise(2, length, 16), ringlet.Sharding(config, length, "zigzag")
        with torch.autocast("cpu", enabled=how == "autocast"):
            if "checkpoint" in how:
                out = checkpoint(
                    step, x.requires_grad_(), sharding, use_reentrant="reentrant" in how
                )
            else:
                out = step(x, sharding)
        assert out.dtype == (torch.bfloat16 if how == "autocast" else torch.float32)
        model.zero_grad()
        out.float().square().mean().backward()
        results.append(copy.deepcopy([p.grad for p in model.parameters()]))
    return results


@pytest.mark.parametrize(
    "how", ["eager", "checkpoint", "reentrant checkpoint", "autocast", "compiled"]
)
def test_averaged_gradients_equal_one_devices(ranks, how):
    lengths = (23, 40)
    by_rank = ranks(4).run(train, Config(2, 2), how, lengths)
    for length, *gradients in zip(lengths, *by_rank, strict=True):
        averaged = [sum(shares) / 4 for shares in zip(*gradients, strict=True)]
        tolerance = 2 * torch.finfo(torch.bfloat16).eps if how == "autocast" else 1e-5
        assert_gradients(averaged, noise(2, length, 16), tolerance)


def train_beside(wrapper, strategy):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", strategy))
    sharding = ringlet.Sharding(Config(**{f"{strategy}_degree": 2}, mesh=mesh), 23)
    if wrapper == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(Model())
    else:
        model = fully_shard(Model(), mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    model(noise(2, 23, 16)[mesh.get_local_rank("data"), None], sharding).square().mean().backward()
    return [p.grad if wrapper == "ddp" else p.grad.full_tensor() for p in model.parameters()]


@pytest.mark.parametrize("strategy", ["ring", "ulysses"])
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
def test_a_mesh_puts_data_parallelism_beside_it(ranks, wrapper, strategy):
    for gradients in ranks(4).run(train_beside, wrapper, strategy):
        assert_gradients(gradients, noise(2, 23, 16))


def check_gather_op(config):
    sharding = ringlet.Sharding(config, 7, "zigzag")
    x = sharding.split(noise(7, 3), 0).requires_grad_()
    report = torch.library.opcheck(
        torch.ops.ringlet.gather, (x, sharding._mesh.name, [7], "zigzag")
    )
    return set(report.values()), sharding.positions.tolist()


def test_gather_passes_opcheck(ranks):
    first, second = ranks(2).run(check_gather_op, Config(2))
    assert first == ({"SUCCESS"}, [0, 5, 6]) and second == ({"SUCCESS"}, [1, 2, 3, 4])
