"""Checking our kernels against `reference`, on a Triton that we haven't run on a GPU."""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ..kernels import eight_bit
from ..kernels.call import Call, Descales
from ..kernels.dropout import Dropout
from ..packing import Packing
from ..problem import Problem
from .contract import MergingBackend
from .reference import Reference

# Ragged lengths, GQA, and more tiles than multiprocessors, so that the last ones are shared.
_SAMPLE = {"batch": 1, "queries": 1700, "keys": 1100, "heads": 16, "kv_heads": 2}
_ROUGH = 0.06  # a weight and a sum of weights, each 3% off: see Note [Rough exponential]
_WAY_OUT = "on this version of Triton; run `pip install triton==3.6.0`"


class _CapturingError(Exception):
    """The check can't read its result during a graph capture. Raising keeps this uncached."""


def why_untrusted(
    backend: MergingBackend, problem: Problem, narrow: torch.dtype | None = None
) -> str | None:
    """Checked once for each device, dtype, 8-bit dtype, head size and set of options."""
    try:
        return _check(backend, replace(problem, **_SAMPLE), narrow)  # type: ignore[arg-type]
    except _CapturingError:
        return "it must be checked on this Triton first; make one call before the capture"


@functools.cache
def _check(backend: MergingBackend, sample: Problem, narrow: torch.dtype | None) -> str | None:
    if torch.cuda.is_current_stream_capturing():
        raise _CapturingError
    try:
        with torch.no_grad():
            errors = _narrow_errors(backend, sample, narrow) if narrow else _errors(backend, sample)
            worst = torch.stack(list(errors)).max().item()
    except Exception as error:
        return f"it fails to compile or launch ({type(error).__name__}) {_WAY_OUT}"
    if worst < (_ROUGH if narrow == torch.int8 else 2 * torch.finfo(sample.dtype).eps):
        return None
    return f"it fails its check against the reference (error {worst:.2g}) {_WAY_OUT}"


def _worst_row(found: Tensor, expected: Tensor) -> Tensor:
    # Rows far below the usual size, such as those that see no key, have no relative precision.
    return ((found - expected).norm(dim=3) / expected.norm(dim=3).clamp(min=0.1)).max()


def _noise(sample: Problem) -> Iterator[Tensor]:
    """q, dout, k and v."""
    generator = torch.Generator(sample.device).manual_seed(0)
    return (
        torch.randn(1, tokens, heads, size, generator=generator, device=sample.device).to(
            sample.dtype
        )
        for tokens, heads in [(sample.queries, sample.heads), (sample.keys, sample.kv_heads)]
        for size in (sample.head_size, sample.value_size)
    )


def _narrow_errors(
    backend: MergingBackend, sample: Problem, narrow: torch.dtype
) -> Iterator[Tensor]:
    q, _, k, v = _noise(replace(sample, dtype=torch.bfloat16))
    k[:, -1, 0] *= 100
    wide = call = _call_with_options(sample)
    if narrow == torch.int8:
        given = [eight_bit.encode(q, "q"), eight_bit.encode(k, "k", grouped=True), v]
        real = [*(eight_bit.decode(x, sample.head_size, torch.float32) for x in given[:2]), v]
        call = replace(call, keys_are_grouped=True)
    else:
        given, half = [x.to(narrow) for x in (q, k, v)], torch.full((), 0.5, device=q.device)
        real = [x.float() / 2 for x in given]
        descales = Descales._make(half.expand(1, x.shape[1], sample.kv_heads) for x in (q, q, v))
        call = replace(call, descales=descales)
    out, lse = backend.forward(given[0], given[1], given[2], call)
    expected, expected_lse = Reference().forward(real[0], real[1], real[2], wide)
    yield _worst_row(out, expected).where(lse.isclose(expected_lse, 1e-3, _ROUGH).all(), torch.inf)


def _errors(backend: MergingBackend, sample: Problem) -> Iterator[Tensor]:
    """The relative error of each result. A wrong LSE counts as an infinite one."""
    q, dout, k, v = _noise(sample)
    call = _call_with_options(sample)
    exact = replace(call, partial=True)
    if "backward" in sample.features:
        out, lse = Reference().forward(q, k, v, exact)
        saved = dout, q, k, v, out.to(q.dtype), lse.masked_fill(lse == -torch.inf, torch.inf)
        gradients = backend.backward(*saved, call), Reference().backward(*saved, exact)
        for found, expected in zip(*gradients, strict=True):
            yield (found - expected).norm() / expected.norm()

    k[:, -1, 0] *= 300  # This key overflows the fixed shift in half of the heads.
    expected, expected_lse = Reference().forward(q, k, v, exact)
    out, lse = backend.forward(q, k, v, call)
    # As if as much weight had gone to values of 0.
    merged, merged_lse = torch.zeros_like(expected), expected_lse.clone()
    backend.forward_onto(q, k, v, exact, merged, merged_lse)
    for found, found_lse in [(out, lse), (2 * merged, merged_lse - math.log(2))]:
        lse_is_right = found_lse.isclose(expected_lse, 1e-4, 1e-3).all()
        yield _worst_row(found, expected).where(lse_is_right, torch.inf)


def _call_with_options(sample: Problem) -> Call:
    def tensor(*values: int) -> Tensor:
        return torch.tensor(values, device=sample.device)

    wanted, keys = sample.features, torch.arange(sample.keys, device=sample.device)[None]
    cuts = tensor(0, 500, sample.queries), tensor(0, 300, sample.keys)
    return Call(
        scale=sample.head_size**-0.5,
        lo=-700 if "window" in wanted else None,
        hi=0 if wanted & {"causal", "window"} else None,
        softcap=5.0 if "softcap" in wanted else None,
        key_mask=(keys < 200) | (keys > 450) if "key_mask" in wanted else None,
        packing=Packing(*cuts, None, None) if "packed" in wanted else None,
        dropout=Dropout(tensor(7), 26) if "dropout" in wanted else None,
        deterministic="deterministic" in wanted,
    )
