"""The arguments of a stack that have something for each token, and their shards."""

from typing import Any

import torch
from torch import Tensor, nn

from ..common.errors import UnsupportedError
from ..parallel.sharding import Sharding
from .arguments import check_length
from .stack import follows_length

# Tensors that the hooks round a stack deal with themselves, or that no layer reads.
_HANDLED = {"input_ids", "inputs_embeds", "attention_mask", "position_ids"}
_DEEPSTACK = "visual_pos_masks", "deepstack_visual_embeds"  # Qwen3-VL's


def check_others(given: dict[str, Any], parameters: list[str], tokens: Tensor) -> None:
    """A trial has covered no other tensor that the stack takes by name, nor a further result."""
    check_length("token_type_ids", _token_types(given, parameters), tokens)
    untried = set(parameters) - {*_HANDLED, *_DEEPSTACK, "token_type_ids", "cache_position"}
    for name, x in given.items():
        asks_for_more = name.startswith("return_") and name != "return_dict" and x
        if asks_for_more or (name in untried and isinstance(x, Tensor)):
            raise UnsupportedError(
                f"{name} is given, and Ringlet doesn't know how to shard it. Leave it out, or call "
                "ringlet.disable_parallelism(model) first."
            )


def split_others(
    given: dict[str, Any], parameters: list[str], sharding: Sharding
) -> dict[str, Any]:
    shards: dict[str, Any] = {}
    if (types := _token_types(given, parameters)) is not None:
        shards["token_type_ids"] = sharding.split(types, 1)
    places, features = map(given.get, _DEEPSTACK)
    if places is not None and features is not None:  # The features are those of these places.
        own = sharding.split(places, 1)
        rows = sharding.split(places.flatten().cumsum(0).view(places.shape), 1)[own] - 1
        shards |= dict(zip(_DEEPSTACK, (own, [x[rows] for x in features]), strict=True))
    return shards


def _token_types(given: dict[str, Any], parameters: list[str]) -> Tensor | None:
    return given.get("token_type_ids") if "token_type_ids" in parameters else None


def text_positions(positions: Tensor | None) -> Tensor | None:
    """Qwen's VL models have three rows for an image's axes, and may have the text's before them."""
    if positions is None or positions.dim() != 3:
        return positions
    return positions[0] if len(positions) == 4 else None


class HighestPosition:
    """Some rotary embeddings scale by the highest position, so every rank must show them that."""

    def __init__(self, stack: nn.Module) -> None:
        self._highest: Tensor | None = None  # in a sharded forward
        self._handles = []
        for rotary in filter(follows_length, stack.children()):
            self._handles.append(rotary.register_forward_pre_hook(self._add, with_kwargs=True))
            self._handles.append(rotary.register_forward_hook(self._drop))

    def note(self, positions: Tensor | None) -> None:
        if self._handles:
            rows = positions[-3:] if positions is not None and positions.dim() == 3 else positions
            self._highest = None if rows is None else rows.amax()

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _add(self, rotary: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._highest is None:
            return None
        positions = kwargs["position_ids"] if len(args) < 2 else args[1]
        positions = torch.cat([positions, self._highest.expand(*positions.shape[:-1], 1)], -1)
        if len(args) < 2:
            return args, kwargs | {"position_ids": positions}
        return (args[0], positions, *args[2:]), kwargs

    def _drop(self, rotary: nn.Module, args: Any, angles: Any) -> Any:
        if self._highest is None:
            return None
        if isinstance(angles, Tensor):
            return angles[..., :-1, :]
        return tuple([x[..., :-1, :] for x in angles])
