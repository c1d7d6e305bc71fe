"""Reviewing a model whenever it is built with, or switched to, `attn_implementation="ringlet"`.

transformers accepts any registered name for any model, and has no hook for checking one. So some
of its public methods are wrapped. They change nothing for a model that doesn't name Ringlet.
"""

import functools
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from transformers.configuration_utils import PreTrainedConfig
from transformers.modeling_utils import PreTrainedModel

from ..common.errors import UnsupportedError
from .attention import NAME
from .review import Part
from .visibility import MASK_STYLE


def watch_models() -> None:
    _wrap(PreTrainedModel, "get_correct_attn_implementation", _before_building)
    _wrap(PreTrainedModel, "post_init", _after_building)
    _wrap(PreTrainedModel, "set_attn_implementation", _switch)
    _wrap(PreTrainedConfig, "to_dict", _without_mask_style)


def _wrap(kind: type, name: str, wrapper: Callable[..., Any]) -> None:
    method = getattr(kind, name)

    @functools.wraps(method)
    def wrapped(self: Any, *args: Any, **kwargs: Any) -> Any:
        return wrapper(self, lambda: method(self, *args, **kwargs))

    setattr(kind, name, wrapped)


def _before_building(model: Any, choose: Callable[[], str]) -> str:
    """Older models look up their attention's class by name, in a table of their file."""
    name = choose()
    if _names_ringlet(model):
        for kind in type(model).__mro__:
            for table in list(getattr(sys.modules.get(kind.__module__), "__dict__", {}).values()):
                if type(table) is dict and isinstance(table.get("eager"), type):
                    table.setdefault(NAME, table["eager"])
    return name


def _after_building(model: Any, finish: Callable[[], None]) -> None:
    finish()
    if not _names_ringlet(model):
        return
    part = Part(model)
    for config, why in part.review():
        _keep(config, "eager", why)
    if not part.reaches_interface and any(code.attends for code in part.code):
        warnings.warn(
            f"{type(model).__name__} doesn't use transformers' attention interface, so it runs "
            f"its own attention, not Ringlet's. Leave out attn_implementation={NAME!r} for it.",
            stacklevel=1,
        )


def _switch(model: Any, switch: Callable[[], None]) -> None:
    before = {id(x): (x, x._attn_implementation) for x in _configs(model)}
    switch()
    if not _names_ringlet(model):
        return
    failures = {id(x): (x, why) for x, why in Part(model).review()}
    if id(model.config) in failures:
        for config, name in before.values():
            config._attn_implementation_internal = name
        raise UnsupportedError(
            f"model is a {type(model).__name__}, whose {failures[id(model.config)][1]}. "
            "Leave this model on its own attention, or use attn_implementation='eager'."
        )
    for config, why in failures.values():
        name = before[id(config)][1]
        _keep(config, "eager" if name == NAME else name, why)


def _keep(config: Any, name: str, why: str) -> None:
    config._attn_implementation_internal = name  # The property would set its sub-configs too.
    warnings.warn(f"{why}. So it runs {name} attention, not Ringlet's.", stacklevel=1)


def _without_mask_style(config: Any, to_dict: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """It follows from the model's code, so a saved config doesn't keep it."""
    settings = to_dict()
    settings.pop(MASK_STYLE, None)
    return settings


def _names_ringlet(model: Any) -> bool:
    return any(config._attn_implementation == NAME for config in _configs(model))


def _configs(model: Any) -> Iterator[Any]:
    waiting = [vars(module).get("config") for module in model.modules()]
    seen = set()
    while waiting:
        if isinstance(config := waiting.pop(), PreTrainedConfig) and id(config) not in seen:
            seen.add(id(config))
            waiting += [getattr(config, name, None) for name in config.sub_configs]
            yield config
