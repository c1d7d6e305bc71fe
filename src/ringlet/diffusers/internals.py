"""Every use of a private name of diffusers. It has no public way to add an attention backend."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from ..common.errors import UnsupportedError

try:
    import diffusers
except ImportError as error:
    raise ImportError(f"{error}. Run `pip install 'ringlet[models]'`.") from error

VERSION = tuple(map(int, diffusers.__version__.split(".")[:2]))
if not (0, 36) <= VERSION <= (0, 43):
    raise UnsupportedError(
        f"diffusers is {diffusers.__version__}, and Ringlet relies on the internals of 0.36 to "
        "0.43. Run `pip install 'diffusers>=0.36,<0.44'`, or upgrade Ringlet."
    )

from diffusers.hooks import HookRegistry, layer_skip, smoothed_energy_guidance_utils  # noqa: E402
from diffusers.hooks._common import _ALL_TRANSFORMER_BLOCK_IDENTIFIERS  # noqa: E402
from diffusers.hooks._helpers import AttentionProcessorRegistry  # noqa: E402
from diffusers.hooks.faster_cache import _FASTER_CACHE_DENOISER_HOOK  # noqa: E402
from diffusers.hooks.hooks import HookFunctionReference as HookFunctionReference  # noqa: E402
from diffusers.models.attention_dispatch import (  # noqa: E402
    AttentionBackendName,
    _AttentionBackendRegistry,
)

NATIVE = AttentionBackendName.NATIVE
FASTER_CACHE = _FASTER_CACHE_DENOISER_HOOK
_PREFIX = "ringlet:"


def add_backend(name: str, function: Callable[..., Any], rebuild: tuple[Any, ...]) -> Any:
    """Register `function` with diffusers' dispatcher, and return the enum member that picks it.

    Another process lacks the member, so it is pickled as `rebuild`: a function and its arguments.
    """
    value = _PREFIX + name
    if value not in AttentionBackendName._value2member_map_:
        member: Any = str.__new__(AttentionBackendName, value)
        member._name_ = member._value_ = value
        member.__reduce_ex__ = lambda protocol: rebuild
        AttentionBackendName._member_map_[value] = member
        AttentionBackendName._value2member_map_[value] = member
        _AttentionBackendRegistry.register(member, supports_context_parallel=True)(function)
    return AttentionBackendName(value)


def knows(name: str) -> bool:
    """Whether diffusers has a backend of that name itself."""
    return name in AttentionBackendName._value2member_map_


def is_ours(member: Any) -> bool:
    return member is not None and member.value.startswith(_PREFIX)


def name_of(member: Any) -> str:
    return "auto" if member is None else AttentionBackendName(member).value.removeprefix(_PREFIX)


def uses_dispatcher(processor: Any) -> bool:
    return hasattr(type(processor), "_attention_backend")


def takes_config(processor: Any) -> bool:
    return uses_dispatcher(processor) and hasattr(processor, "_parallel_config")


def backend_of(processor: Any) -> Any:
    return getattr(processor, "_attention_backend", None)


def reset(processor: Any, member: Any) -> None:
    """Leave the processor with no config, and on this backend if it can hold one."""
    if uses_dispatcher(processor):
        processor._attention_backend, processor._parallel_config = member, None


def set_backend(processor: Any, member: Any) -> None:
    processor._attention_backend = member


def config_of(model_or_processor: Any) -> Any:
    return getattr(model_or_processor, "_parallel_config", None)


def set_config(processor: Any, config: Any) -> None:
    """The processor hands `config` to the backend's function, as `_parallel_config`."""
    processor._parallel_config = config


def hooks_on(module: nn.Module) -> dict[str, Any]:
    """The hooks of diffusers' own kind on a module, by name: offloading, caches and so on."""
    registry = getattr(module, "_diffusers_hook", None)
    return {} if registry is None else registry.hooks


def after_each_new_hook(notice: Callable[[nn.Module, Any], None]) -> None:
    """`notice` gets the module and the hook. It spares each forward a search of the model."""
    register = HookRegistry.register_hook

    @functools.wraps(register)
    def register_hook(self: Any, hook: Any, name: str) -> None:
        register(self, hook, name)
        notice(self._module_ref, hook)

    HookRegistry.register_hook = register_hook


def only_returns_values(watcher: Any) -> bool:
    """Whether it is the mode of perturbed-attention guidance, which gives each token its value."""
    return type(watcher) is layer_skip.AttentionScoreSkipFunctionMode


def skip_alike(kind: type, subclass: type) -> None:
    """Layer skipping looks a processor up by its exact class."""
    AttentionProcessorRegistry._register()
    if kind in AttentionProcessorRegistry._registry:
        AttentionProcessorRegistry.register(subclass, AttentionProcessorRegistry.get(kind))


def is_cache(hook: Any) -> bool:
    """Whether it is one of diffusers' hooks that keep something from step to step."""
    return type(hook).__module__.startswith("diffusers.hooks.") and bool(hook._is_stateful)


def context_of(hook: Any) -> Any:
    """The present `cache_context`, which older versions keep as a name."""
    manager = vars(hook.state_manager)
    return manager.get("_context") or manager.get("_current_context")


@contextlib.contextmanager
def keeping_cache_context(model: nn.Module) -> Iterator[None]:
    """Resetting a cache also ends the `cache_context` that a pipeline may be in."""
    hooks = [x for module in model.modules() for x in hooks_on(module).values() if is_cache(x)]
    managers = [vars(x.state_manager) for x in hooks if hasattr(x, "state_manager")]
    names = "_context", "_current_context"
    contexts = [{name: x[name] for name in names if name in x} for x in managers]
    yield
    for manager, context in zip(managers, contexts, strict=True):
        manager.update(context)


def current_states(hook: Any) -> list[Any]:
    """A cache's state in the present `cache_context`, if it has one yet."""
    if (manager := getattr(hook, "state_manager", None)) is None:
        return [hook.state]
    context = context_of(hook)
    name = getattr(context, "name", context) if context else "inference"
    return [manager._state_cache[name]] if name in manager._state_cache else []


def cached_blocks(model: nn.Module) -> list[str]:
    """The paths of the blocks that a cache of whole blocks would hook, in its order."""
    return [
        f"{name}.{index}"
        for name, stack in model.named_children()
        if name in _ALL_TRANSFORMER_BLOCK_IDENTIFIERS and isinstance(stack, nn.ModuleList)
        for index in range(len(stack))
    ]


def sea_indicator(config: Any, metadata: Any) -> Any:
    return importlib.import_module("diffusers.hooks.sea_cache")._build_indicator(config, metadata)


def search_order() -> tuple[str, ...]:
    """That in which fqn="auto" looks for a stack of blocks. It follows the process's hash seed."""
    return tuple(layer_skip._ALL_TRANSFORMER_BLOCK_IDENTIFIERS)


def set_search_order(names: list[str]) -> None:
    for module in (layer_skip, smoothed_energy_guidance_utils):
        module._ALL_TRANSFORMER_BLOCK_IDENTIFIERS = tuple(names)
