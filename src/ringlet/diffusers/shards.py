"""Telling which tokens a tensor inside a block holds, for a hook that needs more than its shard."""

from collections.abc import Callable
from itertools import combinations

import torch
from torch import Tensor, nn

from ..common.errors import UnsupportedError
from ..parallel.sharding import Sharding
from .plans.model_plan import INFERRED, Address, ModelPlan, modules_at, queries_and_keys
from .streams import Streams

Joined = tuple[str, ...]  # streams, in the order in which a tensor joins them


class Shards:
    """Of one module's [batch, tokens, features] tensors. Every rank must make the same calls."""

    def __init__(self, model: nn.Module, plan: ModelPlan, streams: Streams, path: str) -> None:
        self.streams, self._path = streams, path
        whole = [x for pattern in plan.whole for x in modules_at(model, pattern)]
        is_whole = any(_is_inside(path, x) for x in whole)
        self._sites = set() if is_whole else _queries_near(model, plan, path)
        self._text = {
            stream
            for stream, table in plan.split.items()
            if any(Address.parse(text).name == "encoder_hidden_states" for text in table)
        }

    def lengths(self, with_text: bool) -> dict[str, int]:
        """Of the whole streams, in this forward."""
        lengths = self.streams.step.lengths
        return {name: n for name, n in lengths.items() if with_text or name not in self._text}

    def without_padding(self, hidden_states: Tensor) -> Tensor:
        """This rank's tokens, but not those that are there only so that it has one."""
        candidates = [x for x in self._candidates() if not self._text.issuperset(x)]
        if not any(map(self.streams.is_padded, candidates)):
            return hidden_states
        sharding, is_real = self._find(hidden_states, candidates)
        return hidden_states[:, sharding.split(is_real, 0)]

    def on_whole(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """This rank's shard of what `function` makes of the whole sequence."""
        if not self._sites:  # `x` is whole. Each rank gives a part, in case their draws differ.
            sharding = Sharding(self.streams.mesh, x.shape[1])
            return sharding.gather(sharding.split(function(x), 1), 1)
        sharding, is_real = self._find(x, self._candidates())
        whole = sharding.gather(x, 1).clone()
        whole[:, is_real] = function(whole[:, is_real])
        return sharding.split(whole, 1)

    def _candidates(self) -> list[Joined]:
        known = self.streams.step.lengths
        found: set[Joined] = set()
        for site in self._sites:
            if site == (INFERRED,):  # Such a plan doesn't say in which order streams join.
                found |= {(name,) for name in known}
            present = [name for name in site if name in known]
            found |= {x for n in range(len(present)) for x in combinations(present, n + 1)}
        return sorted(found)

    def _find(self, x: Tensor, candidates: list[Joined]) -> tuple[Sharding, Tensor]:
        """Its sharding, and which of all the tokens are real. Only the ranks' total tells."""
        mesh, lengths = self.streams.mesh, self.streams.step.lengths
        total = int(mesh.gather_all(torch.tensor([x.shape[1]], device=x.device)).sum())
        fitting = set()
        for joined in candidates:
            real = tuple(lengths[name] for name in joined)
            padded = [mesh.size if self.streams.is_padded((x,)) else lengths[x] for x in joined]
            if sum(padded) == total:
                fitting.add((real, tuple(padded)))
        if len(fitting) != 1:
            raise UnsupportedError(
                f"A hook on {self._path} needs the whole sequence, and the plan doesn't tell which "
                f"of the streams {lengths} its {total} tokens are. Remove the hook, or run this "
                "model on one device."
            )
        [(real, held)] = fitting
        is_real = [torch.arange(n, device="cpu") < k for k, n in zip(real, held, strict=True)]
        return Sharding(mesh, held), torch.cat(is_real)


def _is_inside(path: str, outer: str) -> bool:
    return f"{path}.".startswith(f"{outer}.")


def _queries_near(model: nn.Module, plan: ModelPlan, path: str) -> set[Joined]:
    """Those of the attention layers in the module at `path`, or in its block."""
    sites = {
        layer: queries_and_keys(text)[0]
        for pattern, text in plan.attention.items()
        for layer in modules_at(model, pattern)
    }
    while path:
        if near := [x for layer, x in sites.items() if _is_inside(layer, path)]:
            return set(filter(None, near))
        path = path.rpartition(".")[0]
    return set(filter(None, sites.values()))
