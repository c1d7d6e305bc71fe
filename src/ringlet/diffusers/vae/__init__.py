"""An exact parallel VAE: each rank encodes or decodes a run of the picture's rows."""

import functools
from typing import Any

from ...parallel.mesh import Mesh
from .shared_call import SharedCall

_CALLS = "_ringlet_shared_calls"


def share(vae: Any, mesh: Mesh) -> None:
    """Call it on every rank."""
    unshare(vae)
    if mesh.size == 1:
        return
    methods = [x for x in ("encode", "decode") if hasattr(vae, x) and hasattr(vae, f"{x}r")]
    vars(vae)[_CALLS] = calls = [SharedCall(vae, method, mesh) for method in methods]
    for call in calls:
        wrapper = functools.update_wrapper(functools.partial(call), call.own, updated=())
        setattr(vae, call.method, wrapper)
        if reason := call.coder.review(False)[0]:
            call.coder.say_whole(reason)


def unshare(vae: Any) -> None:
    for call in vars(vae).pop(_CALLS, ()):
        call.is_on = False  # It stays in place if a user has wrapped it, as with `torch.compile`.
        for handle in call.coder.handles:
            handle.remove()
        if getattr(vars(vae).get(call.method), "func", None) is call:
            delattr(vae, call.method)
            if getattr(vae, call.method) != call.own:
                setattr(vae, call.method, call.own)


def shared_calls(vae: Any) -> list[SharedCall]:
    return vars(vae).get(_CALLS, [])
