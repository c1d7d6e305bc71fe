"""Sharing the work that has no tokens to split.

A quarter of FLUX's weights only turn the timestep into each block's scales and shifts. Every rank
would read all of them to get the same numbers. Here each reads a share, and one gather follows.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...compiler.forwards import blocks_of, has_own_forward
from ...parallel.mesh import Mesh
from ...parallel.same_weights import has_sharded_weights
from ..model_hooks import hooks_of

_NORMS = {  # Each computes `linear(silu(temb))`.
    "FluxTransformerBlock": ("norm1", "norm1_context"),
    "FluxSingleTransformerBlock": ("norm",),
}


@contextlib.contextmanager
def shared_modulation(model: nn.Module) -> Iterator[None]:
    """For one forward. Whether it applies depends on nothing that ranks may do differently."""
    hooks = hooks_of(model)
    with contextlib.ExitStack() as undo:
        is_shared = hooks and not hooks.fallback and hooks.streams.mesh.size > 1
        if hooks and is_shared and not (torch.is_grad_enabled() or has_sharded_weights(model)):
            modulation = _Modulation(model, hooks.streams.mesh)
            for block in modulation.norms:
                undo.enter_context(
                    block.register_forward_pre_hook(modulation.lend, with_kwargs=True)
                )
                undo.enter_context(
                    block.register_forward_hook(modulation.restore, always_call=True)
                )
        yield


class _Known(nn.Module):
    def __init__(self, result: Tensor) -> None:
        super().__init__()
        self.result = result

    def forward(self, _: Tensor) -> Tensor:
        return self.result


class _Modulation:
    def __init__(self, model: nn.Module, mesh: Mesh) -> None:
        self.norms: dict[nn.Module, list[Any]] = {
            block: [getattr(block, name) for name in _NORMS[type(block).__name__]]
            for block in blocks_of(model)
            if type(block).__name__ in _NORMS
        }
        self._linears = {norm: norm.linear for norms in self.norms.values() for norm in norms}
        modules = itertools.chain(self.norms, (x for norm in self._linears for x in norm.modules()))
        # Offloaded weights aren't there in advance, and a block's own graph wouldn't see a result.
        if not all(map(has_own_forward, modules)):
            self.norms = {}
        self._mesh = mesh
        self._source: Tensor | None = None
        self._results: dict[nn.Module, Tensor] = {}

    def lend(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if (temb := kwargs.get("temb")) is None:
            return
        if self._source is None:
            self._source, self._results = temb, self._compute(temb)
        if temb is self._source:
            for norm in self.norms[block]:
                norm.linear = _Known(self._results[norm])

    def restore(self, block: nn.Module, args: Any, output: Any) -> None:
        for norm in self.norms[block]:
            norm.linear = self._linears[norm]

    def _compute(self, temb: Tensor) -> dict[nn.Module, Tensor]:
        mesh, norms = self._mesh, list(self._linears)
        shares = [norms[rank :: mesh.size] for rank in range(mesh.size)]
        sizes = [[len(temb) * norm.linear.out_features for norm in share] for share in shares]
        activated = F.silu(temb)
        own = [norm.linear(activated).flatten() for norm in shares[mesh.rank]]
        filler = temb.new_zeros(max(map(sum, sizes)) - sum(sizes[mesh.rank]))
        rows = mesh.gather_all(torch.cat([*own, filler]))
        return {
            norm: result.view(len(temb), -1)
            for share, of_share, row in zip(shares, sizes, rows, strict=True)
            for norm, result in zip(share, row[: sum(of_share)].split(of_share), strict=True)
        }
