"""The first-use probe: a small call of a kernel that we can't vouch for, against `reference`.

Vendors' builds differ in ways that no version number shows: options compiled out, older signatures,
known faults. Some adapters have met only stand-ins, and most GPUs have never run our Triton kernel.
And our Hopper kernels are compiled by a Gluon that still changes from one Triton to the next.
"""

import functools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch
from torch import Tensor

from .. import quantization
from ..common.memory import is_capturing
from ..common.triton_setup import compiling_threads
from ..kernels.common.call import Call, Descales
from ..kernels.common.dropout import Dropout
from ..masks.block_sparse import BlockSparseMask, PartialBlocks
from ..masks.varlen import Packing
from ..quantization import FP8, FP8_MAX
from .bias import DENSE_MASKS, BiasBackend
from .contract import FEATURES, Backend, MergingBackend
from .problem import Problem
from .reference import Reference

_KV_HEADS = 2
_IN_DECODING = {"causal", "window", "key_mask", "softcap", "deterministic"}
_VENDORS_ROUNDING = 0.02  # far above that of bf16, and far below the effect of any wrong option
_INT8_ERROR = 0.06  # a weight and a sum of weights, each 3% off: see Note [Approximate exponential]

_verdicts: dict[tuple[Backend, Problem, torch.dtype | None], str | None] = {}


def probe(
    backend: Backend, problem: Problem, advice: str, eight_bit: torch.dtype | None = None
) -> str | None:
    """Why the kernel fails on calls like this one, or None. `eight_bit` is a dtype for q and k.

    It runs once for each device, dtype, head size and set of options. Running out of memory says
    nothing about a kernel, so that is raised, and the next call probes again.
    """
    if isinstance(backend, MergingBackend):
        # Ours get more tiles than SMs, to run Stream-K, and enough keys for Note [Steep rows].
        tokens, group = 2100, 8
        problem = replace(problem, needs_lse=True)  # It is always checked, so one verdict serves.
    else:
        tokens, group = 200, max(problem.heads // max(problem.kv_heads, 1), 1)
    sample = replace(problem, batch=1, queries=tokens, keys=tokens, ring_degree=1)
    sample = replace(sample, heads=_KV_HEADS * group, kv_heads=_KV_HEADS, rotate_method="ring")
    sample = replace(sample, eager_training=False)
    if (key := (backend, sample, eight_bit)) not in _verdicts:
        if is_capturing(problem.device):
            return "it must be probed first; make one call before the capture"
        _verdicts[key] = _Probe(backend, sample, eight_bit).verdict()
    return _verdicts[key] and f"{_verdicts[key]}; {advice}"


def probe_with_lse(backend: Backend, problem: Problem, advice: str) -> str | None:
    """Even if the caller wants no LSE, the blocks that a call is cut into are merged by it."""
    return probe(backend, replace(problem, needs_lse=True), advice)


class _Probe:
    """Most kernels are judged as a whole. Hopper's are held to their worst row, on hard input."""

    def __init__(self, backend: Backend, sample: Problem, eight_bit: torch.dtype | None) -> None:
        self._backend, self._sample, self._eight_bit = backend, sample, eight_bit
        self._is_ours = isinstance(backend, MergingBackend)

    def verdict(self) -> str | None:
        sample = self._sample
        passes: list[Callable[[Call], Tensor]] = [self._forward_error]
        if not self._eight_bit:
            passes += [self._merge_error] * self._is_ours
            passes += [self._backward_error] * ("backward" in sample.features)
        if self._is_ours and self._eight_bit != torch.int8 and sample.features <= _IN_DECODING:
            passes.append(self._decoding_error)
        calls = [self._call()]
        if isinstance(self._backend, BiasBackend) and sample.features & DENSE_MASKS:
            calls = _with_hard_masks(calls[0], sample)
        checks = [functools.partial(each, call) for call in calls for each in passes]
        needs = [FEATURES[name] for name in sorted(sample.features)]
        needs += ["FP8 with descales" if sample.fp8 else str(self._eight_bit or sample.dtype)]
        call = f"a call with {', '.join(needs)} and head size {sample.head_size}"
        try:
            if self._is_ours:  # Each check compiles kernels of its own.
                with ThreadPoolExecutor(compiling_threads(len(checks))) as threads:
                    errors = list(threads.map(_run, checks))
            else:
                errors = list(map(_run, checks))
        except Exception as error:  # Each kernel has its own way to refuse.
            if isinstance(error, (torch.OutOfMemoryError, MemoryError)) or (
                "out of memory" in str(error).lower()
            ):
                raise
            cause = " ".join(str(error).split())[-200:] or type(error).__name__
            return f"this build can't run {call} ({cause})"
        worst = torch.tensor(errors, device="cpu").max().item()  # NaN wins.
        return None if worst <= self._tolerance() else f"this build is off by {worst:.2g} on {call}"

    def _tolerance(self) -> float:
        if not self._is_ours:
            return max(self._backend.error_bound(self._sample), _VENDORS_ROUNDING)
        if self._eight_bit == torch.int8:
            return _INT8_ERROR
        return 2 * torch.finfo(self._sample.dtype).eps

    def _forward_error(self, call: Call, queries: int | None = None) -> Tensor:
        q, _, k, v = self._noise()
        q = q[:, :queries]
        if self._eight_bit == FP8:  # Hopper's FP8 sums keep only 14 bits. On halves they are exact.
            q, k = ((2 * x).round() / 2 for x in (q, k))
        if self._is_ours:  # This key overflows the fixed shift in half of the heads.
            k[:, -1, 0] *= 100 if self._eight_bit else 300
        given, real, descales = [q, k, v], [q, k, v], None
        if self._eight_bit == torch.int8:
            given[:2] = quantization.quantize(q, "q"), quantization.quantize(k, "k", grouped=True)
            real[:2] = (quantization.dequantize(x, q.shape[3], torch.float32) for x in given[:2])
            call = replace(call, keys_are_grouped=True)
        elif self._eight_bit or (not self._is_ours and self._backend.reads(FP8, self._sample)):
            given = [(2 * x).clamp(-FP8_MAX, FP8_MAX).to(FP8) for x in given]
            real = [x.float() / 2 for x in given]
            half = real[0].new_full((), 0.5).expand(k.shape[:3])
            descales = Descales(half[:, :queries], half[:, :queries], half)
        expected = Reference().forward(real[0], real[1], real[2], call)
        found = self._backend.forward(
            given[0], given[1], given[2], replace(call, descales=descales)
        )
        return self._difference(*found, *expected)

    def _decoding_error(self, call: Call) -> Tensor:
        """One query has kernels of its own: one warpgroup, split-KV, and V read in FP8."""
        return self._forward_error(replace(call, lo=None, hi=None), queries=1)

    def _merge_error(self, call: Call) -> Tensor:
        """Of merging in the epilogue, with as much weight again on values of 0."""
        assert isinstance(self._backend, MergingBackend)
        (q, _, k, v), call = self._noise(), replace(call, partial=True)
        k[:, -1, 0] *= 300
        expected, expected_lse = Reference().forward(q, k, v, call)
        out, lse = torch.zeros_like(expected), expected_lse.clone()
        self._backend.forward_onto(q, k, v, call, out, lse)
        return self._difference(2 * out, lse - math.log(2), expected, expected_lse)

    def _backward_error(self, call: Call) -> Tensor:
        q, dout, k, v = self._noise()
        out, lse = Reference().forward(q, k, v, call)
        # A row that is hidden, or absorbed by its mask, has no gradient to compare.
        saved = dout, q, k, v, out.to(q.dtype), lse.masked_fill(lse < -1e30, torch.inf)
        gradients = []
        for backend in (self._backend, Reference()):
            of_mask = []
            if call.mask is not None and "mask_grad" in self._sample.features:
                of_mask = [torch.zeros_like(call.mask, dtype=torch.float32)]
                call = replace(call, mask_grad=of_mask[0])
            gradients.append([*backend.backward(*saved, call), *of_mask])
        return torch.stack([_relative(*pair) for pair in zip(*gradients, strict=True)]).max()

    def _difference(
        self, out: Tensor, lse: Tensor, expected: Tensor, expected_lse: Tensor
    ) -> Tensor:
        if not self._is_ours:
            error = _relative(out, expected)
            if not self._sample.needs_lse:
                return error
            return error.maximum((lse - expected_lse).where(lse != expected_lse, 0).abs().mean())
        # Rows far below the usual size, such as those that see no key, have no relative precision.
        worst_row = ((out - expected).norm(dim=3) / expected.norm(dim=3).clamp(min=0.1)).max()
        close = (1e-3, _INT8_ERROR) if self._eight_bit else (1e-4, 1e-3)
        return worst_row.where(lse.isclose(expected_lse, *close).all(), torch.inf)

    def _noise(self) -> list[Tensor]:
        """q, dout, k and v."""
        sample, generator = self._sample, torch.Generator().manual_seed(0)
        noise = functools.partial(torch.randn, generator=generator, device="cpu")
        dtype = torch.bfloat16 if self._eight_bit else sample.dtype
        return [
            noise(1, sample.queries, heads, size).to(sample.device, dtype)
            for heads in (sample.heads, sample.kv_heads)
            for size in (sample.head_size, sample.value_size)
        ]

    def _call(self) -> Call:
        """In a vendor's short sample, every query sees its own key or the one before."""
        sample, wanted = self._sample, self._sample.features
        keys = torch.arange(sample.keys, device=sample.device)
        left = sample.keys // 5 if "window" in wanted else None
        right = 0 if wanted & {"causal", "window"} else None
        cuts = keys.new_tensor([0, sample.keys * 7 // 20, sample.keys])
        shown = keys.lt(200).logical_and(keys % 7 != 4) | (keys > 450)
        mask = ((keys - keys[:, None]) % 3 != 1)[None, None] if "mask" in wanted else None
        if mask is not None and sample.additive_mask:
            mask = (keys % 4 / 2).where(mask, -torch.inf).to(sample.dtype)
        blocks = keys[: -(-sample.keys // 64)]
        keep = ((blocks - blocks[:, None]) % 5 < 3)[None, None]
        return Call(
            scale=0.8 * sample.head_size**-0.5,
            lo=left and -left,
            hi=right,
            softcap=2.0 if "softcap" in wanted else None,
            key_mask=shown[None] if "key_mask" in wanted else None,
            mask=mask,
            block_mask=BlockSparseMask(keep, 64) if "block_mask" in wanted else None,
            partial_blocks=_partial_blocks(keep, sample.heads) if "mask_mod" in wanted else None,
            packing=Packing(cuts, cuts, left, right) if "packed" in wanted else None,
            dropout=Dropout(keys.new_tensor([7]), 26) if "dropout" in wanted else None,
            deterministic="deterministic" in wanted,
        )


def _with_hard_masks(call: Call, sample: Problem) -> list[Call]:
    """What a bias is known to go wrong on: rows that are hidden, begin hidden, or are very low.

    The second call broadcasts its bias, and has no band, as most blocks of a ring have none.
    """
    keys = torch.arange(sample.keys, device=sample.device)
    rows, is_early = keys[:, None], keys < 130  # That is more than a tile.
    if call.key_mask is not None:
        call = replace(call, key_mask=call.key_mask & ~is_early)
    if call.mask is None:
        return [call, replace(call, hi=None)] if call.causal else [call]
    heads = torch.arange(sample.heads, device=sample.device)[None, :, None, None]
    mask = ((keys - rows + heads) % 3 != 1) & (rows % 50 != 7) & ~(is_early & (rows % 4 == 1))
    if sample.additive_mask:
        bias = (keys % 4 / 2 - 120 * (rows % 4 == 3)).to(sample.dtype)
        is_lowest = (is_early & (rows % 4 == 2)) | (rows % 50 == 9)
        mask = bias.masked_fill(is_lowest, torch.finfo(sample.dtype).min).where(mask, -torch.inf)
    return [replace(call, mask=mask), replace(call, mask=mask[:, :1, 1:2], hi=None)]


def _partial_blocks(keep: Tensor, heads: int) -> PartialBlocks:
    """Those of the diagonal and every fifth beside it. Each head has a pattern of its own."""
    index = torch.arange(keep.shape[3], device=keep.device)
    is_partial = (index - index[:, None]) % 5 == 0
    places = is_partial.flatten().cumsum(0).view(keep.shape).sub_(1).where(is_partial, -1)
    shape = int(is_partial.sum()), 1, heads, 64, 64
    draws = torch.rand(shape, generator=torch.Generator().manual_seed(0), device="cpu")
    return PartialBlocks(places.int(), (draws < 0.7).to(keep.device))


@torch.no_grad()
def _run(check: Callable[[], Tensor]) -> float:
    return check().item()


def _relative(found: Tensor, expected: Tensor) -> Tensor:
    return (found - expected).norm() / expected.norm()
