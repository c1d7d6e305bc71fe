"""Showing attention to what watches torch's: a `TorchFunctionMode`, or a patch of the function.

Note [Watchers]
Perturbed-attention guidance and the like replace `scaled_dot_product_attention`, which Ringlet
doesn't call. So while anything watches it, we do call it, with a mode of our own beneath all the
others, and whatever they pass on reaches Ringlet. A watcher may mix tokens, so it is shown whole
sequences, as on one device. What it passes on is split among the ranks again.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._dynamo.utils import (
    _disable_side_effect_safety_checks_for_current_subtracer as _with_side_effects,
)
from torch.overrides import _get_current_function_mode_stack

from ..common.errors import UnsupportedError
from ..common.logs import warn_once
from ..dispatch.sdpa import TORCH_SDPA, scaled_dot_product_attention
from ..dispatch.sdpa_watchers import OwnMode, watchers
from ..parallel.mesh import Mesh
from ..parallel.sharding import Sharding

PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa")

Arguments = dict[str, Any]  # torch's, by name
Style = tuple[int, tuple[str, ...]]  # how many of them a caller passes by position, and the others


def show(attend: Callable[[Arguments], Tensor], given: Arguments, style: Style) -> Tensor:
    """Call torch's attention as the model would have. `attend` gets what the watchers pass on."""
    count, names = style
    if given["attn_mask"] is not None and "attn_mask" not in PARAMETERS[:count]:
        names = (*names, "attn_mask")  # It may be padding, which the model wasn't given.
    function = F.scaled_dot_product_attention
    if function is scaled_dot_product_attention:
        function = TORCH_SDPA
    with modes_set_to([_Beneath(attend), *_get_current_function_mode_stack()]):
        return function(*[given[x] for x in PARAMETERS[:count]], **{x: given[x] for x in names})


def show_whole(
    attend: Callable[..., Tensor],
    given: Arguments,
    style: Style,
    queries: "Sharding | _Ragged",
    keys: Sharding | None,
) -> Tensor:
    """`attend(arguments, shardings)` is Ringlet's attention. Keys with no sharding are whole."""
    if not torch.compiler.is_compiling():
        warn_once(
            f"{name_of(watchers()[0])} watches torch's attention, so each rank gathers whole "
            "sequences for it, which is slower and takes more memory."
        )
    mask, whole = given["attn_mask"], {"query": queries.gather(given["query"], 2)}
    if keys is not None:
        whole |= {name: keys.gather(given[name], 2) for name in ("key", "value")}
    elif mask is not None and mask.shape[-2] > 1:
        whole["attn_mask"] = queries.gather(mask, -2)

    def share(passed: Arguments) -> Tensor:
        lengths = [passed[name].shape[2] for name in ("query", "key")]
        if keys is None or lengths != [queries.length, keys.length]:
            return attend(passed, None)
        shards = {name: keys.split(passed[name], 2) for name in ("key", "value")}
        shards["query"] = queries.split(passed["query"], 2)
        return queries.gather(attend(passed | shards, (queries, keys)), 2)

    return queries.split(show(share, given | whole, style), 2)


@torch.compiler.disable
def as_held(mesh: Mesh, stream: Sharding, query: Tensor) -> "Sharding | _Ragged":
    """Cross-attention may serve only some of a stream, as Helios' leaves out the history."""
    own = torch.tensor([query.shape[2], stream.local_length], device=query.device)
    held, expected = mesh.gather_all(own).T.tolist()
    return stream if held == expected else _Ragged(mesh, held)


class _Ragged:
    """Like a `Sharding` whose ranks hold any numbers of tokens, in order."""

    def __init__(self, mesh: Mesh, counts: list[int]) -> None:
        self._counts, self._rank, self.length = counts, mesh.rank, sum(counts)
        self._padded = Sharding(mesh, max(counts) * mesh.size)

    def gather(self, x: Tensor, dim: int) -> Tensor:
        x, most = x.movedim(dim, -1), max(self._counts)
        padded = self._padded.gather(F.pad(x, (0, most - x.shape[-1])), -1).split(most, -1)
        parts = [part[..., :count] for part, count in zip(padded, self._counts, strict=True)]
        return torch.cat(parts, -1).movedim(-1, dim).contiguous()

    def split(self, x: Tensor, dim: int) -> Tensor:
        return x.split(self._counts, dim)[self._rank]


def show_shards(attend: Callable[[Arguments], Tensor], given: Arguments, style: Style) -> Tensor:
    """For where the sequences can't be made whole. The watchers may then only observe."""
    results: list[Tensor] = []

    def unchanged(passed: Arguments) -> Tensor:
        if any(passed.get(x) is not given[x] for x in PARAMETERS[:4]):
            raise _changes_shards(name)
        results.append(attend(passed))
        return results[0]

    name = name_of(watchers()[0])
    out = show(unchanged, given, style)
    if len(results) != 1 or out is not results[0]:
        raise _changes_shards(name)
    return out


def _changes_shards(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"{name} changes torch's attention, and would see only one rank's tokens. Use a "
        "ringlet.diffusers.ModelPlan, not a plan in diffusers' format, and a prompt with a token "
        "for each rank. Or run this model on one device."
    )


def name_of(watcher: Any) -> str:
    return getattr(watcher, "__qualname__", type(watcher).__name__)


@contextlib.contextmanager
def modes_set_to(modes: list[Any]) -> Iterator[None]:
    """torch can only add a mode on top of the others."""
    before = _get_current_function_mode_stack()
    # Dynamo allows no side effect in a checkpoint, unless told. These two undo each other.
    _with_side_effects(_set_modes, modes)
    try:
        yield
    finally:
        _with_side_effects(_set_modes, before)


def _set_modes(modes: list[Any]) -> None:
    for _ in range(torch._C._len_torch_function_stack()):
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


def pass_on(func: Any, args: Any, kwargs: Any) -> Any:
    """For a mode of ours. Under a mode, Dynamo fails on the `super()` in `Tensor.unflatten`."""
    if func is Tensor.unflatten and torch.compiler.is_compiling():
        func = torch.unflatten
    return func(*args, **(kwargs or {}))


class _Beneath(OwnMode):
    def __init__(self, attend: Callable[[Arguments], Tensor]) -> None:
        super().__init__()
        self._attend = attend

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not TORCH_SDPA:
            return pass_on(func, args, kwargs)
        passed = {**dict(zip(PARAMETERS, args, strict=False)), **(kwargs or {})}
        if missing := 4 - passed["query"].dim():  # A watcher may fold the heads into the batch.
            passed |= {name: passed[name][(None,) * missing] for name in PARAMETERS[:3]}
            return self._attend(passed)[(0,) * missing]
        return self._attend(passed)
