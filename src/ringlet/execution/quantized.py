"""q, k and v in 8 bits: quantized before they travel, and dequantized if a backend needs it."""

import torch
from torch import Tensor

from .. import quantization
from ..common.memory import part, take
from ..kernels.common.call import Descales
from ..parallel.placement import Runs, end_to_end
from ..quantization import FP8
from .inputs import Inputs
from .plan import Plan

_SAMPLED_KEYS = 128  # Any centre gives the right result, and a rough one serves nearly as well.


def quantize_qkv(plan: Plan, inputs: Inputs) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """This rank's q, k and v, as bytes, since gloo knows no FP8. Then the keys' centre."""
    q, k, v = inputs[:3]
    if plan.quantized_dtype == FP8:
        if plan.mesh.size == 1:  # Nothing travels, and each view costs decoding a microsecond.
            return q, k, v, None
        return q.view(torch.int8), k.view(torch.int8), v.view(torch.int8), None
    shown = _shown_keys(plan, inputs)
    # A soft cap needs the scores themselves, not only their differences.
    centre = None if plan.options.softcap else _centre(plan, k, shown)
    grouped = any(each.call.keys_are_grouped for each in plan.calls[0])
    return (
        quantization.quantize(q, "q", centre),
        quantization.quantize(k, "k", centre, shown, grouped),
        quantization.quantize(v, "v") if plan.mesh.size > 1 else v,
        centre,
    )


def _in_fp8(x: Tensor) -> Tensor:
    return x if x.dtype == FP8 else x.view(FP8)


def _positions(runs: Runs, device: torch.device) -> Tensor:
    ranges = [torch.arange(run.start, run.stop, device=device) for run in runs or [range(0)]]
    return torch.cat(ranges) if len(ranges) > 1 else ranges[0]


def _shown_keys(plan: Plan, inputs: Inputs) -> Tensor | None:
    """Which of this rank's keys aren't padding, which may hold anything."""
    shown = None if inputs.key_mask is None else take(inputs.key_mask, 1, plan.own_keys)
    if inputs.cu_seqlens_k is None:
        return shown
    packed = _positions(plan.own_keys, inputs.k.device)[None] < inputs.cu_seqlens_k[-1]
    return packed if shown is None else shown & packed


def _centre(plan: Plan, k: Tensor, shown: Tensor | None) -> Tensor:
    """The mean of evenly spaced keys, which are the same ones under any sharding."""
    runs, stride = plan.own_keys, plan.problem.keys // _SAMPLED_KEYS | 1
    picks = [
        slice(stored.start + -run.start % stride, stored.stop, stride)
        for run, stored in zip(runs, end_to_end(map(len, runs)), strict=True)
    ]

    def sampled(x: Tensor) -> Tensor:
        return (
            x[:, picks[0]]
            if len(picks) == 1
            else torch.cat([x[:, :0], *(x[:, p] for p in picks)], 1)
        )

    sample = sampled(k)
    if plan.mesh.size == 1 and shown is None:
        centre = sample.mean(1)
    else:
        counted = torch.nn.functional.pad(sample.float(), (0, 1), value=1)
        if shown is not None:
            counted = counted.where(sampled(shown)[:, :, None, None], 0)
        sums = plan.mesh.gather_all(counted.sum(1)).sum(0)
        centre = (sums[..., :-1] / sums[..., -1:]).to(k.dtype)
    # One key that isn't finite mustn't spoil the queries that don't see it.
    return centre.nan_to_num_(0, 0, 0).contiguous()


class Dequantizer:
    """One rank's tensors after any exchange, as its backend takes them."""

    def __init__(self, plan: Plan, inputs: Inputs, q: Tensor) -> None:
        self._plan, self._inputs, self._dtype = plan, inputs, plan.problem.dtype
        self._q = q
        # What centring the keys took from each query's scores, if anything depends on that.
        self.offsets: Tensor | None = None
        options, dequantizes = plan.options, not plan.backend_reads_8_bits
        if not q.numel():
            return
        if plan.quantized_dtype == FP8:
            self._q, queries = _in_fp8(q), plan.schedule.query_pool.runs
            self._of_queries = [self._by_token(name, "q", queries, q) for name in "qk"]
            if dequantizes:
                both = (self._of_queries[0] * self._of_queries[1])[..., None]
                by_head = both.expand(-1, -1, -1, q.shape[2] // both.shape[2]).flatten(2)
                self._q = quantization.descale(self._q, by_head, self._dtype)
        elif plan.quantized_dtype:
            if options.keeps_lse or inputs.sinks is not None:
                self.offsets = quantization.offsets(q).nan_to_num(0, 0, 0) * plan.scale
            if dequantizes:
                self._q = quantization.dequantize(q, plan.problem.head_size, self._dtype)

    def operands(
        self, step: int, k: Tensor, v: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Descales | None]:
        """q, and a step's k and v."""
        plan, dtype = self._plan, self._dtype
        if plan.quantized_dtype == FP8:
            k, v = _in_fp8(k), _in_fp8(v)
            of_values = self._by_token("v", "k", plan.schedule.steps[step].keys, v)
            if plan.backend_reads_8_bits:
                return self._q, k, v, Descales(self._of_queries[0], self._of_queries[1], of_values)
            return self._q, k.to(dtype), quantization.descale(v, of_values, dtype), None
        if plan.quantized_dtype:
            if plan.backend_reads_8_bits:
                dtype = torch.bfloat16
            else:
                k = quantization.dequantize(k, plan.problem.head_size, dtype)
            is_int8 = v.dtype == torch.int8
            v = (
                quantization.dequantize(v, plan.problem.value_size, dtype)
                if is_int8
                else v.to(dtype)
            )
        return self._q, k, v, None

    def _by_token(self, name: str, side: str, runs: Runs, like: Tensor) -> Tensor:
        """The descale of q, k or v, for the tokens of `like`, which is on the side of q or of k."""
        plan, descale = self._plan, getattr(self._inputs, f"{name}_descale")
        heads, offsets = (
            plan.kv_heads[plan.mesh.ulysses.rank],
            getattr(self._inputs, f"cu_seqlens_{side}"),
        )
        shape = plan.problem.batch, like.shape[1], len(heads)  # See Note [Open key length].
        if descale is None:
            return self._q.new_ones((), dtype=torch.float32).expand(shape)
        if descale.numel() == 1:
            return descale.float().as_strided(shape, (0, 0, 0))
        descale = part(descale.float(), 1, heads)
        if offsets is None:  # One view, in place of two
            return descale.as_strided(shape, (descale.stride(0), 0, descale.stride(1)))
        positions = _positions(runs, descale.device)
        return descale[torch.searchsorted(offsets[1:-1].contiguous(), positions, right=True)][None]
