"""Finding a module's own forward, which diffusers' hooks keep at the end of their chain."""

from collections.abc import Iterator
from typing import Any

from torch import nn

Place = tuple[dict[str, Any], str]  # a table of attributes, and a name in it


def blocks_of(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(module, nn.ModuleList) and next(child.children(), None):
            yield child
        else:
            yield from blocks_of(child)


def has_own_forward(module: nn.Module) -> bool:
    """Whether it runs its class's forward, compiled or not."""
    return _is_own(module, module.forward)


def model_hooks_on(module: nn.Module) -> list[Any]:
    """diffusers' hooks, the innermost first."""
    registry = vars(module).get("_diffusers_hook")
    return [] if registry is None else list(registry.hooks.values())


def place_of_own_forward(module: nn.Module) -> Place | None:
    """None if something else has replaced it, as accelerate's offloading does."""
    if has_own_forward(module):
        return vars(module), "forward"
    for hook in model_hooks_on(module)[:1]:
        link = vars(hook.fn_ref)
        for name in ("original_forward", "forward"):
            if _is_own(module, link[name]):
                return link, name
    return None


def _is_own(module: nn.Module, forward: Any) -> bool:
    function = getattr(forward, "__func__", None)
    names = "_torchdynamo_orig_callable", "_ringlet_compiled"
    return type(module).forward in (function, *[getattr(function, x, None) for x in names])
