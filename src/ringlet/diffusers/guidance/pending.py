"""A tensor that another branch is still computing."""

import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

# Pipelines trim or cast one result before they make the next call, so these don't wait.
_DEFERRED = {"__getitem__", "__neg__", "neg", "to", "float", "clone", "contiguous", "detach"}
_filling = threading.RLock()  # A rank's background thread may fill what its main thread is using.


class PendingTensor(Tensor):
    """Its first use waits, even a look at its shape. It then turns into a plain tensor in place."""

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        if getattr(func, "__name__", "") in _DEFERRED and len(tensors) == 1 and args:
            with _filling:
                if type(args[0]) is PendingTensor:
                    return _derive(args[0], func, args[1:], kwargs)
        wait_for(tensors)
        return func(*args, **kwargs)


def pending(device: torch.device, wait: Callable[[], None]) -> Tensor:
    """`wait` has it filled, or raises."""
    x = Tensor._make_subclass(PendingTensor, torch.empty(0, device=device))  # It is no view.
    vars(x).update(wait=wait, derived=[], home=device)
    return x


def wait_for(leaves: list[Any]) -> None:
    for x in leaves:
        # A failed operation on the result raises only once the result is there.
        while type(x) is PendingTensor and (wait := vars(x).get("wait")):
            wait()


def fill(x: Tensor, value: Tensor) -> None:
    with _filling, torch._C.DisableTorchFunctionSubclass():
        derived, is_inference = vars(x)["derived"], x.is_inference()
        with torch.inference_mode(is_inference), torch.no_grad():
            x.data = value if value.is_inference() == is_inference else value.clone()
            x.__class__ = Tensor
            vars(x).clear()
            for reference, operation in derived:
                if (other := reference()) is not None:
                    try:
                        fill(other, operation(x))
                    except Exception as error:
                        _spoil(other, error)


def _derive(base: Tensor, func: Any, args: Any, kwargs: Any) -> Tensor:
    """It is computed as soon as `base` is there, before anything can write to that."""
    x = pending(vars(base)["home"], lambda: wait_for([base]))
    vars(base)["derived"].append((weakref.ref(x), lambda value: func(value, *args, **kwargs)))
    return x


def _spoil(x: Tensor, error: Exception) -> None:
    def wait() -> None:
        raise error

    vars(x)["wait"] = wait
