"""A VAE's `encode` or `decode`, shared among ranks."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...attachments.tracing import while_tracing
from ...common.hook_tables import make_innermost
from ...common.named import Named
from ...dispatch.sdpa import TORCH_SDPA
from ...dispatch.sdpa_watchers import watchers
from ...parallel.lockstep import Lockstep
from ...parallel.mesh import Mesh
from .known import Review, review
from .observers import only_observing, unknown_hooks
from .operations import OnRows
from .rows import Rows

_MEDDLES = "a hook on one of its layers changes that layer's tensors"


class Coder(Named):
    """The hooks that split the input of a VAE's encoder or decoder, and gather its result.

    The VAE's own code round it is left to run whole, so its slices, tiles and runs of frames are
    those of one process.
    """

    def __init__(self, vae: nn.Module, path: str, mesh: Mesh) -> None:
        super().__init__()
        self.mode, self.module = OnRows(), vae.get_submodule(path)
        self._path, self._mesh = path, mesh
        self._subject = f"{type(vae).__name__}'s {path}"
        self.sharing: Review | None = None  # set for the length of a shared call
        self._said: set[str] = set()
        self.handles = [
            self.module.register_forward_pre_hook(self._split),
            self.module.register_forward_hook(self._gather),
        ]
        self.keep_hooks_innermost()

    def review(self, is_traced: bool) -> tuple[Any, ...]:
        """Offloading, adapters and hooks can be added at any time, so each call looks again."""
        found = review(self._path, self.module)
        if found.why_whole is None and is_traced and unknown_hooks(self.module):
            found = Review("it has a hook, whose effect can't be watched in compiled code")
        return tuple(found)

    def keep_hooks_innermost(self) -> None:
        """So that a user's hooks on the coder itself see whole tensors."""
        make_innermost(self.module, *self.handles)

    def say_whole(self, reason: str) -> None:
        if reason not in self._said:
            self._said.add(reason)
            logging.getLogger("ringlet").warning(
                f"{self._subject} runs whole on every rank: {reason}."
            )

    def _split(self, _: nn.Module, args: tuple[Any, ...]) -> Any:
        if self.sharing is None or not args:
            return None
        stride, thinnest = self.sharing.stride, self.sharing.thinnest
        latent_rows, rest = divmod(args[0].shape[-2], stride)
        if rest:
            reason = f"the height of its input isn't a multiple of {stride}"
            while_tracing(self.name, "say_whole", reason)
        if rest or latent_rows < 2 * thinnest:
            return None
        self.mode.rows = Rows(self._mesh, latent_rows, thinnest, args[0].device)
        return self.mode.rows.split(args[0]), *args[1:]

    def _gather(self, _: nn.Module, args: Any, output: Any) -> Any:
        rows, self.mode.rows = self.mode.rows, None
        if rows is None:
            return None
        if isinstance(output, Tensor):
            return rows.gather(output)
        return rows.gather(output[0]), *output[1:]  # CogVideoX's cache of frames stays in shards.


class SharedVaeCall(nn.Module):
    """It is a module so that it can be kept in step, and replayed, as a model's forward is."""

    def __init__(self, vae: nn.Module, method: str, mesh: Mesh) -> None:
        super().__init__()
        self.vae, self.method, self.mesh = vae, method, mesh
        self.own, self.is_on = getattr(vae, method), True
        self.coder = Coder(vae, f"{method}r", mesh)
        self._meddling: list[int] = []  # the keys of hooks among which one changes tensors
        self._lockstep = Lockstep(self.coder.module, mesh)
        self._lockstep.attach(self)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        tensors = {key: x for key, x in given.items() if isinstance(x, Tensor)}
        if not (self.is_on and tensors):
            return self.own(*args, **kwargs)
        is_traced = torch.compiler.is_compiling()
        found = Review(*while_tracing(self.coder.name, "review", is_traced))
        reason = found.why_whole or self._why_not_now(list(tensors.values()))
        hooks = [] if reason or is_traced else unknown_hooks(self.coder.module)
        if hooks and [key for _, key in hooks] == self._meddling:
            reason = _MEDDLES
        names = [f"input {n + 1} to the VAE's {self.method}" for n in range(len(tensors))]
        verdict = self._lockstep.compare(
            dict(zip(names, tensors.values(), strict=True)),
            {"why the VAE runs whole": reason, "whether the VAE has hooks": bool(hooks)},
        )
        first = next(iter(tensors))
        given[first] = given[first] * verdict.to(given[first].dtype)
        args = tuple([given.pop(n) for n in range(len(args))])
        if not reason and not hooks:
            return self._on_shards(found, args, given)
        if not reason:
            undo_draws = _generator_restorer(tensors[first].device)
            with only_observing(hooks, self.coder.mode) as meddlers:
                output = self._on_shards(found, args, given)
            if not self._on_any_rank(bool(meddlers)):
                return output
            undo_draws()
            self._meddling, reason = [key for _, key in hooks], _MEDDLES
        while_tracing(self.coder.name, "say_whole", reason)
        return self.own(*args, **given)

    def _why_not_now(self, tensors: list[Tensor]) -> str | None:
        is_recording = torch.is_grad_enabled()
        if is_recording and any(x.requires_grad for x in (*tensors, *self.vae.parameters())):
            return "gradients are on. Call it under torch.no_grad()"
        return "a TorchFunctionMode or a patch watches torch's attention" if watchers() else None

    def _on_shards(self, found: Review, args: Any, kwargs: Any) -> Any:
        coder, attention = self.coder, F.scaled_dot_product_attention
        if not torch.compiler.is_compiling():
            coder.keep_hooks_innermost()
        coder.sharing = found
        if attention is not TORCH_SDPA:  # Ringlet's own drop-in would pass the mode by.
            F.scaled_dot_product_attention = TORCH_SDPA
        try:
            with coder.mode:
                return self.own(*args, **kwargs)
        finally:
            coder.sharing = coder.mode.rows = None
            if attention is not TORCH_SDPA:
                F.scaled_dot_product_attention = attention

    def _on_any_rank(self, flag: bool) -> bool:
        if self.mesh.agreement is None:
            return flag
        return any(self.mesh.agreement.share(flag, is_new_call=False).values())


def _generator_restorer(device: torch.device) -> Callable[[], Any]:
    if device.type == "cpu":
        return functools.partial(torch.set_rng_state, torch.get_rng_state())
    module = torch.get_device_module(device)
    return functools.partial(module.set_rng_state, module.get_rng_state(device), device)
