"""The hooks that split a model's streams among the ranks and gather them, as its plan says."""

import functools
from itertools import combinations
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..attachments.layout import Layout
from ..common.hook_tables import move_hooks
from ..dispatch.sdpa_watchers import watchers
from ..parallel.mesh import Mesh
from ..parallel.sharding import Sharding
from .cp_plan import infer_lengths
from .plans.model_plan import (
    INFERRED,
    REST,
    RESULT,
    Address,
    ModelPlan,
    modules_at,
    parameters_of,
    queries_and_keys,
    streams_in,
)


class Step(NamedTuple):
    """What one forward has found out."""

    lengths: dict[str, int]  # by stream
    padding: dict[tuple[str, ...], Tensor]  # True where visible


class Order(NamedTuple):
    """Another order than the model's own for a stream's tokens, from its split to its gather."""

    stream: str
    tokens: Tensor  # for each position
    positions: Tensor  # for each token


class _Edit(NamedTuple):
    text: str
    address: Address
    stream: str
    dim: Any
    gathers: bool
    is_tokens: bool


class _Shards(Layout):
    """Many of a model's tensors stay whole. A shard is told from them by its length."""

    def __init__(self, streams: "Streams") -> None:
        super().__init__(rank=0, ranks=1)
        self._streams = streams

    def token_dims(self, x: Tensor) -> list[int]:
        dims = super().token_dims(x) if x.dim() < 5 else []  # A video has no tokens yet.
        if torch._guards.TracingContext.try_get():  # `x` is a stand-in, and no length is known.
            return dims
        lengths = self._streams.local_lengths()
        return [dim for dim in dims if x.shape[dim] in lengths]


class Streams:
    def __init__(self, model: nn.Module, plan: ModelPlan, mesh: Mesh) -> None:
        self.mesh, self.step = mesh, Step({}, {})
        self.order: Order | None = None
        self.layout = _Shards(self)
        self._plan = plan
        self._joins = [queries_and_keys(text)[0] for text in plan.attention.values()]
        self._edits: dict[str, list[_Edit]] = {}  # by the module's path
        for gathers, tables in enumerate((plan.split, plan.gather)):
            for stream, table in tables.items():
                for place, (text, dim) in enumerate(table.items()):
                    edit = _Edit(text, Address.parse(text), stream, dim, bool(gathers), place == 0)
                    for path in modules_at(model, edit.address.module):
                        self._edits.setdefault(path, []).append(edit)
        self._hooked: dict[str, tuple[nn.Module, list[Any]]] = {}

    def attach(self, model: nn.Module) -> None:
        """Hook the modules that are there now: LoRA wraps a layer in a new one."""
        for path, edits in self._edits.items():
            module = model.get_submodule(path)
            if path in self._hooked and self._hooked[path][0] is module:
                continue
            self._unhook(path)
            handles: list[Any] = []
            if inputs := [edit for edit in edits if edit.address.name != RESULT]:
                hook = functools.partial(self._edit_input, inputs, parameters_of(module))
                handles.append(module.register_forward_pre_hook(hook, with_kwargs=True))
            if outputs := [edit for edit in edits if edit.address.name == RESULT]:
                hook = functools.partial(self._edit_output, outputs)
                handles.append(module.register_forward_hook(hook))
                move_hooks(module._forward_hooks, handles[-1].id, last=False)
            self._hooked[path] = module, handles

    def detach(self) -> None:
        for path in list(self._hooked):
            self._unhook(path)

    def _unhook(self, path: str) -> None:
        for handle in self._hooked.pop(path, (None, []))[1]:
            handle.remove()

    def sharding(self, streams: tuple[str, ...], shard: Tensor, dim: int) -> Sharding:
        """Of these streams, each split and then joined, as `shard` is."""
        known = self.step.lengths
        if streams == (INFERRED,):
            return Sharding(self.mesh, infer_lengths(self.mesh, list(known.values()), shard, dim))
        absent = [x for x in self._plan.may_be_absent if x not in known]
        streams = tuple([x for x in streams if x not in absent]) or streams
        if missing := [stream for stream in streams if stream not in known]:
            raise RuntimeError(
                f"The stream {missing[0]!r} hasn't been split. Pass its tokens, and call a "
                "parallel model as model(...), not by its forward."
            )
        lengths = tuple([self._padded_length(stream) for stream in streams])
        if all(n < self.mesh.size for n in lengths):
            raise self._too_few(" + ".join(streams), sum(lengths))
        return Sharding(self.mesh, lengths)

    def local_lengths(self) -> list[int]:
        """Those of this rank's shards so far, alone and joined."""
        streams = self.step.lengths
        own = {x: Sharding(self.mesh, self._padded_length(x)).local_length for x in streams}
        joins = [joined for count in (1, 2, 3) for joined in combinations(own, count)]
        # A layer may join a stream twice, as HiDream's join two layers of one text.
        ends = [joined[start:] for joined in self._joins for start in range(len(joined))]
        joins += [joined for joined in ends if all(x in own for x in joined)]
        return [sum([own[x] for x in joined]) for joined in joins]

    def split_cache(self, stream: str, x: Tensor) -> Tensor:
        """This rank's shard of keys or values that an earlier forward has stored whole."""
        self.step.lengths[stream] = x.shape[1]
        return Sharding(self.mesh, x.shape[1]).split(x, 1)

    def is_padded(self, streams: tuple[str, ...]) -> bool:
        lengths = self.step.lengths
        return any(self._padded_length(x) > lengths[x] for x in streams if x in lengths)

    def _edit_input(
        self, edits: list[_Edit], parameters: list[str], module: nn.Module, args: Any, kwargs: Any
    ) -> Any:
        args, kwargs = list(args), dict(kwargs)
        for edit in edits:
            name = edit.address.name
            if name in kwargs:
                kwargs[name] = self._apply(edit, kwargs[name])
            elif name in parameters[: len(args)]:
                args[parameters.index(name)] = self._apply(edit, args[parameters.index(name)])
        return tuple(args), kwargs

    def _edit_output(self, edits: list[_Edit], module: nn.Module, args: Any, output: Any) -> Any:
        for edit in edits:
            output = self._apply(edit, output)
        return output

    def _apply(self, edit: _Edit, value: Any) -> Any:
        if isinstance(edit.dim, str):
            return None if value is None else self._count_here(edit, value)
        change = functools.partial(self._gather if edit.gathers else self._split, edit)
        item = edit.address.item
        if item is None or not isinstance(value, (tuple, list)):
            return tree_map_only(Tensor, change, value)
        return type(value)([*value[:item], change(value[item]), *value[item + 1 :]])

    def _gather(self, edit: _Edit, x: Tensor) -> Tensor:
        whole = self.sharding((edit.stream,), x, edit.dim).gather(x, edit.dim)
        return self._reordered(edit, whole, edit.dim)

    def _reordered(self, edit: _Edit, x: Tensor, dim: int) -> Tensor:
        """A user's hook may have resized the input since the order was chosen."""
        order = self.order
        if order is None or order.stream != edit.stream or len(order.tokens) != x.shape[dim]:
            return x
        return x.index_select(dim, (order.positions if edit.gathers else order.tokens).to(x.device))

    def _split(self, edit: _Edit, x: Tensor) -> Tensor:
        dim, ndim = edit.dim if isinstance(edit.dim, tuple) else (edit.dim, x.dim())
        if x.dim() != ndim or not -ndim <= dim < ndim:
            return x  # such as one timestep for the whole sample
        if "+" in edit.stream:
            return self._split_joined(edit, x, dim)
        size, lengths = x.shape[dim], self.step.lengths
        if edit.is_tokens and edit.stream in self._plan.may_change_length:
            lengths[edit.stream] = size
        if not edit.is_tokens and size == 1 and lengths.get(edit.stream) != 1:
            return x
        length = lengths.setdefault(edit.stream, size)
        if size != length:
            raise ValueError(
                f"{edit.text} has shape {list(x.shape)}, but its sequence has {length} tokens. "
                f"Pass them all in dimension {dim}."
            )
        if extra := self._padded_length(edit.stream) - length:
            if edit.is_tokens:
                visible = x.new_ones(len(x), length, dtype=torch.bool)
                visible = self.step.padding.get((edit.stream,), visible)[:, :length]
                self.step.padding[edit.stream,] = F.pad(visible, (0, extra), value=False)
            x = F.pad(x.movedim(dim, -1), (0, extra)).movedim(-1, dim)
        elif length < self.mesh.size and edit.stream not in self._plan.may_be_empty:
            raise self._too_few(edit.stream, length)
        x = self._reordered(edit, x, dim)
        return x if self.mesh.size == 1 else Sharding(self.mesh, length + extra).split(x, dim)

    def _split_joined(self, edit: _Edit, x: Tensor, dim: int) -> Tensor:
        """One of the streams may be new, and then has the tokens that the others leave."""
        streams, lengths = streams_in(edit.stream), self.step.lengths
        new = [stream for stream in streams if stream not in lengths]
        rest = x.shape[dim] - sum([lengths.get(stream, 0) for stream in streams])
        if len(new) > 1 or rest < 0 or (rest and not new):
            raise ValueError(
                f"{edit.text} has shape {list(x.shape)}, but it should join {edit.stream!r}, and "
                f"the lengths so far are {lengths}. Pass all their tokens in dimension {dim}."
            )
        lengths.update({stream: rest for stream in new if stream != REST})
        parts = x.split([lengths.get(stream, rest) for stream in streams], dim)
        edits = [edit._replace(stream=stream, is_tokens=False) for stream in streams]
        shards = [
            part if each.stream == REST else self._split(each, part)
            for each, part in zip(edits, parts, strict=True)
        ]
        return torch.cat(shards, dim)

    def _padded_length(self, stream: str) -> int:
        least = self.mesh.size if stream in self._plan.may_be_padded else 0
        return max(self.step.lengths[stream], least)

    def _count_here(self, edit: _Edit, count: int) -> int:
        """How many of the stream's first or last `count` tokens this rank holds."""
        sharding = Sharding(self.mesh, self.step.lengths[edit.stream])
        [(start, stop)] = sharding._bounds
        reach = count - start if edit.dim == "first" else count - (sharding.length - stop)
        return min(max(reach, 0), stop - start)

    def _too_few(self, stream: str, length: int) -> ValueError:
        return ValueError(
            f"The {stream} has {length} tokens, too few for {self.mesh.size} ranks. "
            "Use lower degrees, or a longer input."
        )


def take_padding(plan: ModelPlan, given: dict[str, Any]) -> dict[tuple[str, ...], Tensor]:
    """Remove padding masks from the arguments, before the model makes dense ones of them."""
    padding = {}
    for name, entry in plan.padding.items():
        mask = given.get(name)
        if not isinstance(mask, Tensor) or mask.dim() != 2:
            continue
        streams, dtype = entry if isinstance(entry, tuple) else (entry, mask.dtype)
        # Such a model also takes a dense mask. A watcher may read the rows that it hides.
        if mask.dtype == dtype and not (isinstance(entry, tuple) and watchers()):
            padding[streams_in(streams)], given[name] = mask.bool(), None
    return padding


def key_mask_of(step: Step, streams: tuple[str, ...], keys: int) -> Tensor | None:
    """The padding of these streams, which together have so many keys."""
    if streams in step.padding:
        # Models hide a key by adding -10000, which changes nothing if they hide them all.
        mask = step.padding[streams]
        return mask | ~mask.any(1, keepdim=True)
    masks = {name: step.padding[name,] for name in streams if (name,) in step.padding}
    if not masks:
        return None
    some = next(iter(masks.values()))
    known = {**step.lengths, **{name: mask.shape[1] for name, mask in masks.items()}}
    # A stream has no noted length on one device, or if it is whole or absent.
    rest = keys - sum([known.get(name, 0) for name in streams])
    parts = [
        masks[name] if name in masks else some.new_ones(len(some), known.get(name, rest))
        for name in streams
    ]
    return torch.cat(parts, 1)
