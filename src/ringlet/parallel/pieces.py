"""Running the pieces of a plan on a backend, with every option cut to fit each piece."""

import functools
from dataclasses import replace

import torch
from torch import Tensor

from ..backends.contract import MergingBackend
from ..kernels.call import Call, Descales
from ..kernels.dropout import Dropout, threshold_for
from ..memory import broadcast_part, part, take, wide
from ..packing import Packing
from ..problem import Inputs
from .partials import Merge, Sum
from .plan import Step
from .setup import Setup, band_of


class Pieces:
    """One rank's queries in one call, after any exchange of heads."""

    def __init__(
        self,
        setup: Setup,
        inputs: Inputs,
        q: Tensor,
        mask_grad: Tensor | None = None,
        offsets: Tensor | None = None,  # what q's scores lack, as [batch, heads, queries]
    ) -> None:
        self._offsets = offsets
        self._backend, self._inputs, self._q = setup.backend, inputs, q
        self._setup = setup
        self._heads = setup.heads[setup.team.ulysses.rank]
        self._masks = {"mask": inputs.mask, "mask_grad": mask_grad}
        self._call, self._sinks = setup.call, None
        if inputs.sinks is not None:
            self._sinks = part(inputs.sinks, 0, self._heads).to(wide(q.dtype))[:, None]
            self._sinks = self._sinks if offsets is None else self._sinks - offsets
        if inputs.seed is not None:
            seed = setup.team.gather_all(inputs.seed)[0]
            dropout = Dropout(seed, threshold_for(setup.options.dropout_p))
            self._call = replace(self._call, dropout=dropout)
        if inputs.cu_seqlens_q is not None and inputs.cu_seqlens_k is not None:
            packing = Packing(inputs.cu_seqlens_q, inputs.cu_seqlens_k, *self._reach())
            self._call = replace(self._call, packing=packing)

    def forward(
        self, step: Step, merge: Merge, k: Tensor, v: Tensor, descales: Descales | None = None
    ) -> None:
        backend, is_last = self._backend, step is self._setup.plan.steps[-1]
        for queries, keys, call in self._calls(step, not is_last):
            tensors = part(self._q, 1, queries), part(k, 1, keys), part(v, 1, keys)
            if descales is not None:
                parts = map(part, descales, (1, 1, 1), (queries, queries, keys))
                call = replace(call, descales=Descales._make(parts))
            if not isinstance(backend, MergingBackend):
                merge.add(queries, *backend.forward(*tensors, call))
            elif not merge.covers(queries):
                backend.forward_onto(*tensors, call, *merge.rows(queries))
            elif self._sinks is not None:
                merge.add(queries, *backend.forward_with_sinks(*tensors, call, self._sinks))
                self._sinks = None
            else:
                merge.add(queries, *backend.forward(*tensors, call))

    def finish(self, merge: Merge) -> None:
        """Merge the sinks, unless a kernel has, and restore the LSE of the original keys."""
        if self._sinks is not None:
            merge.add(range(self._q.shape[1]), None, self._sinks)
        if self._offsets is not None:
            merge.result()[1].add_(self._offsets)

    def backward(
        self, step: Step, k: Tensor, v: Tensor, rows: list[Tensor], dq: Sum, partial: bool
    ) -> list[Tensor]:
        """Add to `dq`, and return the step's dk and dv.

        `rows` is dout, out, the LSE and perhaps its gradient, all with tokens in dimension 1.
        """
        dk, dv = Sum(k, k.shape), Sum(v, v.shape)
        for queries, keys, call in self._calls(step, len(self._setup.plan.steps) > 1, partial):
            dout, out, lse, *dlse = (part(x, 1, queries) for x in rows)
            lse = lse.squeeze(3).transpose(1, 2)
            q, own_k, own_v = part(self._q, 1, queries), part(k, 1, keys), part(v, 1, keys)
            gradients = self._backend.backward(dout, q, own_k, own_v, out, lse, call)
            dq.add(queries, gradients[0])
            dk.add(keys, gradients[1])
            dv.add(keys, gradients[2])
            if dlse:
                # A kernel computes dS = P * (dout . v - dout . out), and the LSE needs P * dlse.
                # With v = 0, dout = (1, 0, ...) and out = (-dlse, 0, ...), those are the same.
                unit = torch.zeros_like(dout)
                unit[..., 0] = 1
                zeros, stand_in = torch.zeros_like(own_v), (unit * -dlse[0]).to(out.dtype)
                gradients = self._backend.backward(unit, q, own_k, zeros, stand_in, lse, call)
                dq.add(queries, gradients[0])
                dk.add(keys, gradients[1])
        return [dk.total(), dv.total()]

    def _reach(self) -> tuple[int | None, int | None]:
        problem, (left, right) = self._setup.problem, self._setup.options.reach
        longest = problem.queries + problem.keys  # so that a window fits in int32
        return left and min(left, longest), right and min(right, longest)

    @functools.cached_property
    def _one_sequence(self) -> Packing:
        """An unpacked call's band. Its offsets are made on the device, so that graphs hold them."""
        problem = self._setup.problem
        ends = torch.arange(2, device=problem.device, dtype=torch.int32)
        keys = problem.queries if self._setup.options.top_left else problem.keys
        return Packing(ends * problem.queries, ends * keys, *self._reach())

    def _calls(
        self, step: Step, beside_transfer: bool, partial: bool = False
    ) -> list[tuple[range, range, Call]]:
        key_mask, calls = self._inputs.key_mask, []
        if key_mask is not None:
            key_mask = take(key_mask, 1, step.keys).expand(len(self._q), -1)
        for block, query_shift, key_shift, is_table in step.pieces:
            queries, keys, *_ = block.moved(query_shift, key_shift)
            fields = band_of(block)
            if beside_transfer:
                fields["spare_multiprocessors"] = self._setup.spare_in_ring
            if is_table:
                packing, own = self._call.packing or self._one_sequence, self._setup.plan.query_pool
                fields["packing"] = replace(packing, query_runs=own.runs, key_runs=step.keys)
            elif self._call.packing and self._setup.problem.packed_alike:
                # The band is then the block's too, and a side that hides nothing here is open.
                packing = self._call.packing
                left = None if fields["lo"] is None else packing.left
                right = None if fields["hi"] is None else packing.right
                fields["packing"] = replace(packing, left=left, right=right)
            for name, mask in self._masks.items():
                if mask is not None:
                    for dim, indices in enumerate([self._heads, queries, keys], 1):
                        mask = broadcast_part(mask, dim, indices)
                    fields[name] = mask
            call = replace(
                self._call,
                key_mask=None if key_mask is None else part(key_mask, 1, block.keys),
                first_query=queries.start,
                first_key=keys.start,
                partial=partial or self._call.partial,
                **fields,
            )
            calls.append((block.queries, block.keys, call))
        return calls
