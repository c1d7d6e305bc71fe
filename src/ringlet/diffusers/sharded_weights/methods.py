"""The methods of a model, and of its adapters, that would take a shard for a whole weight."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from ...common.errors import UnsupportedError
from ...parallel.same_weights import describe_weights
from .gathering import GATHERINGS, Gathering
from .refusals import GROUP_OFFLOADING, LAYERWISE_CASTING
from .shards import by_parameter, is_shard, outside_autograd, places_in

_OWNER = "_ringlet_sharded_by"  # on each module that has a shard
_DATA: Any = torch.Tensor.data
_EARLIER = "Add them before ringlet.enable_parallelism."


def _apply(gathering: Gathering, stock: Any, *args: Any, **kwargs: Any) -> Any:
    """It is behind `to`, `cuda` and `half`."""
    with outside_autograd():
        result = stock(*args, **kwargs)
    gathering.notice_a_move()
    return result


def _save(gathering: Gathering, stock: Any, *args: Any, **kwargs: Any) -> Any:
    gathering.group.agree({"operation": f"save_pretrained of {type(gathering.model).__name__}"})
    with gathering.group.gathered(gathering.model, torch.device("cpu")):
        return stock(*args, **kwargs)


def _on_whole_weights(gathering: Gathering, stock: Any, *args: Any, **kwargs: Any) -> Any:
    """PEFT changes one layer's whole weight, and each rank keeps its rows."""
    layer, group = stock.__self__, gathering.group
    if not any(map(is_shard, layer.parameters())):  # Some adapters merge inside a forward.
        return stock(*args, **kwargs)
    adapter = describe_weights(layer)  # Different ones would each leave their rows in the weight.
    group.agree({"operation": f"an adapter's {stock.__name__}", **adapter})
    with group.gathered(layer) as wholes:
        places = by_parameter(places_in(layer))
        result = stock(*args, **kwargs)
        with outside_autograd():
            for shard, whole in wholes.items():
                module, name = places[whole][0]
                shard._local_tensor.copy_(group.rows_of(getattr(module, name)))
    return result


def _add_adapter(gathering: Gathering, stock: Any, *args: Any, **kwargs: Any) -> Any:
    """Plain LoRA needs only the weight's shape. DoRA reads the weight, and PiSSA changes it."""
    options = dict(kwargs)
    for config in [x for x in (*args, *kwargs.values()) if hasattr(x, "peft_type")]:
        options |= vars(config)
    is_plain = options.get("init_lora_weights") in (True, False, "gaussian")
    if is_plain and not options.get("use_dora") and _is_lora(stock.__self__):
        return stock(*args, **kwargs)
    return _on_whole_weights(gathering, stock, *args, **kwargs)


def _is_lora(layer: nn.Module) -> bool:
    return type(layer).__module__ == "peft.tuners.lora.layer"


def _refuse(reason: str, gathering: Gathering, stock: Any, *args: Any, **kwargs: Any) -> Any:
    name = type(gathering.model).__name__
    raise UnsupportedError(f"shard_weights is True, so {name} can't take {reason}")


_OF_THE_MODEL: dict[str, Callable[..., Any]] = {
    "_apply": _apply,
    "save_pretrained": _save,
    "enable_group_offload": functools.partial(_refuse, GROUP_OFFLOADING),
    "enable_layerwise_casting": functools.partial(_refuse, LAYERWISE_CASTING),
    "fuse_qkv_projections": functools.partial(_refuse, f"fused projections. {_EARLIER}"),
    "resize_token_embeddings": functools.partial(_refuse, f"new tokens. {_EARLIER}"),
}
_OF_AN_ADAPTER: dict[str, Callable[..., Any]] = {
    "merge": _on_whole_weights,
    "unmerge": _on_whole_weights,
    "update_layer": _add_adapter,
}


class _Replacement(functools.partial[Any]):
    """Unlike a closure, it follows a copy of the model."""


def replace_methods(gathering: Gathering) -> None:
    _replace(gathering.model, _OF_THE_MODEL, gathering)
    for unit in gathering.units.values():
        for module, _ in unit.places:
            vars(module)[_OWNER] = gathering
    for module in gathering.model.modules():
        for name, child in module.named_children():
            _notice_adapter(module, name, child)
    _watch_torch()


def restore_methods(model: nn.Module) -> None:
    for attributes in map(vars, model.modules()):
        attributes.pop(_OWNER, None)
        for name in [name for name, x in attributes.items() if isinstance(x, _Replacement)]:
            del attributes[name]


def _replace(module: nn.Module, table: dict[str, Any], gathering: Gathering) -> None:
    for name, function in table.items():
        if hasattr(type(module), name):
            stock = types.MethodType(getattr(type(module), name), module)
            replacement = vars(module)[name] = _Replacement(function, gathering, stock)
            vars(replacement)["__wrapped__"] = stock  # A pipeline reads the signature.


def _notice_adapter(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if name == "base_layer" and child is not None and _OWNER in vars(child):
        _replace(parent, _OF_AN_ADAPTER, vars(child)[_OWNER])


def _set_data(x: Any, value: Any) -> None:
    """A DTensor ignores `weight.data = value`, which is how many scripts merge weights."""
    owner = next((each for each in GATHERINGS if any(x is y for y in each.shards())), None)
    if owner is None:
        return _DATA.__set__(x, value)
    if (value.shape, value.dtype, value.device) != (x.shape, x.dtype, x.device):
        raise UnsupportedError(
            f"shard_weights is True, so a weight of {list(x.shape)} in {x.dtype} on {x.device} "
            f"can't take data of {list(value.shape)} in {value.dtype} on {value.device}. Call "
            "model.to(...), or replace the weight before ringlet.enable_parallelism."
        )
    with outside_autograd():
        is_split = is_shard(value) and value.placements == x.placements
        whole = value.full_tensor() if is_shard(value) and not is_split else value
        x._local_tensor.copy_(value._local_tensor if is_split else owner.group.rows_of(whole))


@functools.cache
def _watch_torch() -> None:
    """PEFT wraps a layer, and a script sets a weight's data, without a word to the model."""
    DTensor.data = property(_DATA.__get__, _set_data)  # type: ignore[assignment]
    nn.modules.module.register_module_module_registration_hook(_notice_adapter)
