"""An exact parallel VAE: each rank encodes or decodes a run of the picture's rows."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from ...compiler.cuda_graphs import Replayer
from ...parallel.mesh import Mesh
from .shared_call import SharedVaeCall

_CALLS, _REPLAYS = "_ringlet_shared_calls", "_ringlet_replays"


def share(vae: Any, mesh: Mesh) -> None:
    """Call it on every rank."""
    unshare(vae)
    if mesh.size == 1:
        return
    methods = [x for x in ("encode", "decode") if hasattr(vae, x)]
    methods = [x for x in methods if getattr(vae, f"{x}r", None) is not None]
    vars(vae)[_CALLS] = calls = [SharedVaeCall(vae, method, mesh) for method in methods]
    for call in calls:
        wrapper = functools.update_wrapper(functools.partial(call), call.own, updated=())
        setattr(vae, call.method, wrapper)
        if reason := call.coder.review(False)[0]:
            call.coder.say_whole(reason)
    if _REPLAYS in vars(vae):
        replay(vae)


def unshare(vae: Any) -> None:
    for call in vars(vae).pop(_CALLS, ()):
        call.is_on = False  # It stays in place if a user has wrapped it, as with `torch.compile`.
        for handle in call.coder.handles:
            handle.remove()
        wrapped = getattr(vars(vae).get(call.method), "func", None)
        if isinstance(wrapped, SharedVaeCall):
            delattr(vae, call.method)
            if getattr(vae, call.method) != call.own:
                setattr(vae, call.method, call.own)


@contextlib.contextmanager
def unshared(vae: Any) -> Iterator[None]:
    for call in vars(vae)[_CALLS]:
        call.is_on = False
    try:
        yield
    finally:
        for call in vars(vae)[_CALLS]:
            call.is_on = True


def replay(vae: Any) -> None:
    """Replay `decode` from a CUDA graph whenever it is shared, as a rank then waits for Python.

    Inductor would gain a tenth more on video, for a minute's compiling at each size.
    """
    vars(vae)[_REPLAYS] = True
    for call in vars(vae).get(_CALLS, ()):
        if call.method == "decode" and call._compiled_call_impl is None:
            call._compiled_call_impl = Replayer(call, contextlib.nullcontext)


def is_shared(vae: Any) -> bool:
    return _CALLS in vars(vae)
