"""One small call of a vendor's kernel, checked against `reference` before its first real one.

Builds differ in ways that no version number shows: options compiled out, older signatures, known
faults. And some of the adapters have met only stand-ins, so they may misread the real thing.
"""

import functools
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ...kernels.call import Call, Descales
from ...memory import is_capturing
from ...packing import Packing
from ...problem import FP8, Problem
from ..contract import FEATURES, Backend
from ..reference import Reference

_TOKENS, _KV_HEADS = 200, 2
_ROUNDING = 0.02  # far above that of bf16, and far below the effect of any wrong option

_verdicts: dict[tuple[Backend, Problem], str | None] = {}


def why_it_fails(backend: Backend, problem: Problem, advice: str) -> str | None:
    heads = _KV_HEADS * max(problem.heads // max(problem.kv_heads, 1), 1)
    sizes = {"batch": 1, "queries": _TOKENS, "keys": _TOKENS, "kv_heads": _KV_HEADS, "heads": heads}
    sample = replace(problem, **sizes, ring_degree=1, rotate_method="ring")  # type: ignore[arg-type]
    if (backend, sample) not in _verdicts:
        if is_capturing(problem.device):
            return "it must be tried out first; make one call before the capture"
        _verdicts[backend, sample] = _verdict(backend, sample)
    reason = _verdicts[backend, sample]
    return reason and f"{reason}; {advice}"


def _verdict(backend: Backend, sample: Problem) -> str | None:
    needs = [FEATURES[name] for name in sorted(sample.features)]
    needs += ["FP8 with descales" if sample.fp8 else str(sample.dtype)]
    call = f"a call with {', '.join(needs)} and head size {sample.head_size}"
    try:
        with torch.no_grad():
            worst = torch.stack(list(_errors(backend, sample))).max().item()
    except Exception as error:  # Each vendor has its own way to refuse.
        cause = " ".join(str(error).split())[-200:] or type(error).__name__
        return f"this build can't run {call} ({cause})"
    if worst <= max(backend.error_bound(sample), _ROUNDING):
        return None
    return f"this build is off by {worst:.2g} on {call}"


def _errors(backend: Backend, sample: Problem) -> Iterator[Tensor]:
    noise = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0), device="cpu")
    q, dout, k, v = (
        noise(1, _TOKENS, heads, size).to(sample.device, sample.dtype)
        for heads in (sample.heads, sample.kv_heads)
        for size in (sample.head_size, sample.value_size)
    )
    given, call = (q, k, v), _call_with_options(sample)
    exact = replace(call, partial=True)
    if backend.reads(FP8, sample):
        given = (2 * q).to(FP8), (2 * k).to(FP8), (2 * v).to(FP8)
        q, k, v = (x.float() / 2 for x in given)
        half = q.new_full((), 0.5).expand(1, _TOKENS, _KV_HEADS)
        call = replace(call, descales=Descales(half, half, half))
    expected, expected_lse = Reference().forward(q, k, v, exact)
    out, lse = backend.forward(*given, call)
    yield (out - expected).norm() / expected.norm()
    if sample.needs_lse:
        yield (lse - expected_lse).abs().mean()
    if "backward" in sample.features:
        saved = dout, q, k, v, expected.to(q.dtype), expected_lse
        gradients = backend.backward(*saved, call), Reference().backward(*saved, exact)
        for found, right in zip(*gradients, strict=True):
            yield (found - right).norm() / right.norm()


def _call_with_options(sample: Problem) -> Call:
    """Every query sees its own key or the one before, so no row is empty."""
    wanted, keys = sample.features, torch.arange(_TOKENS, device=sample.device)
    left = 40 if "window" in wanted else None
    right = 0 if wanted & {"causal", "window"} else None
    cuts = torch.tensor([0, 70, _TOKENS], device=sample.device)
    return Call(
        scale=0.8 * sample.head_size**-0.5,
        lo=left and -left,
        hi=right,
        softcap=2.0 if "softcap" in wanted else None,
        key_mask=(keys % 7 != 4)[None] if "key_mask" in wanted else None,
        mask=((keys - keys[:, None]) % 3 != 1)[None, None] if "mask" in wanted else None,
        packing=Packing(cuts, cuts, left, right) if "packed" in wanted else None,
        deterministic="deterministic" in wanted,
    )
