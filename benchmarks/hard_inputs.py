"""The time that `hopper` takes on input built to defeat its fixed shift, against its usual time.

python -m benchmarks.hard_inputs
"""

import functools
import statistics

import torch
from torch import Tensor

import ringlet

KINDS = ("late_logit", "rising_logits", "logits_near_minus_200", "huge_values", "huge_and_late")


def hard_input(kind: str, heads: int, tokens: int, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """fp32 q, k and v on the GPU. Any other `kind` gives plain noise."""
    generator = torch.Generator("cuda").manual_seed(0)
    q, k, v = torch.randn(3, 1, tokens, heads, size, device="cuda", generator=generator)
    bias = torch.zeros(tokens, device="cuda")  # on each key's logit, through channel 0
    if kind == "late_logit":
        bias[-3] = 200
    elif kind == "rising_logits":
        bias = torch.linspace(0, 300, tokens, device="cuda")
    elif kind == "logits_near_minus_200":
        bias -= 200
    elif kind == "huge_and_late":  # The weights stay finite, but their product with v doesn't.
        bias[-3] = 40
    q[..., 0], k[..., 0] = 16, bias[:, None] * size**0.5 / 16
    return q, k, v * (1e30 if kind.startswith("huge") else 1)


def main() -> None:
    from triton.testing import do_bench

    print(torch.cuda.get_device_name())
    for shape in [(24, 4608, 128), (24, 16896, 128), (30, 17664, 64), (3, 4608, 128)]:
        inputs = {kind: [x.bfloat16() for x in hard_input(kind, *shape)] for kind in ("", *KINDS)}
        times: dict[str, list[float]] = {kind: [] for kind in inputs}
        for _ in range(3):
            for kind, tensors in inputs.items():
                call = functools.partial(ringlet.attention, *tensors, backend="hopper")
                times[kind].append(do_bench(call, warmup=10, rep=40, return_mode="median"))
        usual = statistics.median(times.pop(""))
        ratios = [f"{kind} {statistics.median(ms) / usual:.2f}" for kind, ms in times.items()]
        print(f"1x{'x'.join(map(str, shape))}: {', '.join(ratios)}")


if __name__ == "__main__":
    main()
