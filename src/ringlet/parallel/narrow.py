"""q, k and v in 8 bits: making them fit to travel, and then fit for the backend."""

import torch
from torch import Tensor

from ..kernels import eight_bit
from ..kernels.call import Descales
from ..memory import part, take
from ..problem import FP8, Inputs
from .placement import Runs, count, end_to_end
from .plan import Step
from .setup import Setup

_SAMPLED_KEYS = 128  # Any centre gives the right result, and a rough one serves nearly as well.


def narrowed(setup: Setup, inputs: Inputs) -> tuple[Tensor, Tensor, Tensor]:
    """This rank's q, k and v, as bytes. gloo knows no FP8."""
    q, k, v = inputs[:3]
    if setup.narrow == FP8:
        return q.view(torch.int8), k.view(torch.int8), v.view(torch.int8)
    shown = _shown_keys(setup, inputs)
    # A soft cap needs the scores themselves, not only their differences.
    centre = None if setup.options.softcap else _centre(setup, k, shown)
    return (
        eight_bit.encode(q, "q", centre),
        eight_bit.encode(k, "k", centre, shown, setup.call.keys_are_grouped),
        eight_bit.encode(v, "v") if setup.team.size > 1 else v,
    )


def _positions(runs: Runs, device: torch.device) -> Tensor:
    ranges = [torch.arange(run.start, run.stop, device=device) for run in runs or [range(0)]]
    return torch.cat(ranges) if len(ranges) > 1 else ranges[0]


def _shown_keys(setup: Setup, inputs: Inputs) -> Tensor | None:
    """Which of this rank's keys aren't padding, which may hold anything."""
    shown = None if inputs.key_mask is None else take(inputs.key_mask, 1, setup.own_keys)
    if inputs.cu_seqlens_k is None:
        return shown
    packed = _positions(setup.own_keys, inputs.k.device)[None] < inputs.cu_seqlens_k[-1]
    return packed if shown is None else shown & packed


def _centre(setup: Setup, k: Tensor, shown: Tensor | None) -> Tensor:
    """The mean of evenly spaced keys, which are the same ones under any sharding."""
    runs, stride = setup.own_keys, setup.problem.keys // _SAMPLED_KEYS | 1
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
    if setup.team.size == 1 and shown is None:
        centre = sample.mean(1)
    else:
        counted = torch.nn.functional.pad(sample.float(), (0, 1), value=1)
        if shown is not None:
            counted = counted.where(sampled(shown)[:, :, None, None], 0)
        sums = setup.team.gather_all(counted.sum(1)).sum(0)
        centre = (sums[..., :-1] / sums[..., -1:]).to(k.dtype)
    # One key that isn't finite mustn't spoil the queries that don't see it.
    return centre.nan_to_num_(0, 0, 0).contiguous()


class Reader:
    """One rank's tensors after any exchange, as its backend takes them."""

    def __init__(self, setup: Setup, inputs: Inputs, q: Tensor) -> None:
        self._setup, self._inputs, self._dtype = setup, inputs, setup.problem.dtype
        self.q = q
        self.offsets: Tensor | None = None  # only if anything depends on them
        options, widens = setup.options, not setup.backend_reads_narrow
        if not q.numel():
            return
        if setup.narrow == FP8:
            self.q, queries = q.view(FP8), setup.plan.query_pool.runs
            self._of_queries = [self._by_token(name, "q", queries) for name in "qk"]
            if widens:
                both = (self._of_queries[0] * self._of_queries[1])[..., None]
                by_head = both.expand(-1, -1, -1, q.shape[2] // both.shape[2]).flatten(2)
                self.q = eight_bit.times(self.q, by_head, self._dtype)
        elif setup.narrow:
            if options.return_lse or options.requires_grad or inputs.sinks is not None:
                self.offsets = eight_bit.offsets(q).nan_to_num(0, 0, 0) * setup.call.scale
            if widens:
                self.q = eight_bit.decode(q, setup.problem.head_size, self._dtype)

    def read(self, step: Step, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Descales | None]:
        setup, dtype = self._setup, self._dtype
        if setup.narrow == FP8:
            k, v, of_values = k.view(FP8), v.view(FP8), self._by_token("v", "k", step.keys)
            if setup.backend_reads_narrow:
                return k, v, Descales(self._of_queries[0], self._of_queries[1], of_values)
            return k.to(dtype), eight_bit.times(v, of_values, dtype), None
        if setup.narrow:
            if setup.backend_reads_narrow:
                dtype = torch.bfloat16
            else:
                k = eight_bit.decode(k, setup.problem.head_size, dtype)
            is_code = v.dtype == torch.int8
            v = eight_bit.decode(v, setup.problem.value_size, dtype) if is_code else v.to(dtype)
        return k, v, None

    def _by_token(self, name: str, side: str, runs: Runs) -> Tensor:
        """The descale of q, k or v, for tokens on the side of q or of k."""
        setup, descale = self._setup, getattr(self._inputs, f"{name}_descale")
        heads, offsets = (
            setup.kv_heads[setup.team.ulysses.rank],
            getattr(self._inputs, f"cu_seqlens_{side}"),
        )
        shape = setup.problem.batch, count(runs), len(heads)
        if descale is None:
            return self.q.new_ones((), dtype=torch.float32).expand(shape)
        if descale.numel() == 1:
            return descale.float().view(()).expand(shape)
        descale = part(descale.float(), 1, heads)
        if offsets is None:
            return descale[:, None].expand(shape)
        positions = _positions(runs, descale.device)
        return descale[torch.searchsorted(offsets[1:-1].contiguous(), positions, right=True)][None]
