"""SeaCache, which decides from the spectrum of the model's whole input."""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn

from .. import internals
from .cache_adapter import NO_CACHE, BlockCacheAdapter


class SeaCache(BlockCacheAdapter):
    """It is on the model itself. The blocks' hooks share its gate."""

    serves_one_rank = True  # whose weights may be sharded
    _call: Any = None

    def why_not(self) -> str | None:
        if self.hook.use_stack_boundary and self.host.plan.split:
            return f"bypasses the layers at which a plan may split. {NO_CACHE}"
        return super().why_not()

    def install(self) -> None:
        shared = self.hook.shared_state
        self._resolve = self.replace(shared, "resolve_gate", self._resolve_together)
        self._warn = self.replace(shared, "mark_fail_open", self._warn_if_true)
        if self.hook.raw_vision_callback is not None:
            self._latents = self.replace(self.hook, "raw_vision_callback", self._whole_latents)

    def begin(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._call = args, kwargs

    def settings(self) -> dict[str, Any]:
        """Without any of these, a rank computes in full and doesn't come to the gate."""
        context = internals.context_of(self.hook)
        step = [getattr(context, x, None) for x in ("step_index", "num_inference_steps", "sigma")]
        given = [float(x) if isinstance(x, Tensor) and x.numel() == 1 else x for x in step]
        return super().settings() | {"the cache_context": (given, torch.is_grad_enabled())}

    def _whole_latents(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        call, self._call = self._call or (args, kwargs), None
        return self._latents(module, *call)

    def _warn_if_true(self, message: str) -> None:
        if "cannot safely bypass" not in message:  # sharded weights, when ranks may disagree
            self._warn(message)

    def _resolve_together(self, state: Any, metadata: Any, indicator: Any, config: Any) -> bool:
        if indicator is None:  # diffusers makes none if the weights are sharded.
            with contextlib.suppress(TypeError, ValueError, RuntimeError):
                indicator = internals.sea_indicator(config, metadata)
        self._resolve(state, metadata, indicator, config)
        # Every rank has the whole input, up to rounding. All follow rank 0: Note [One decision].
        own = [state.gate_should_compute, state.accumulated_distance]
        bits = torch.tensor(own, dtype=torch.float64, device="cpu").view(torch.int32)
        first = self.host.streams.mesh.gather_all(bits.to(state.gen_input.device))[0]
        computes, state.accumulated_distance = first.cpu().view(torch.float64).tolist()
        state.gate_should_compute = bool(computes)
        self._drop_history_of_other_sizes(state)
        return bool(computes)

    def _drop_history_of_other_sizes(self, state: Any) -> None:
        """diffusers compares shapes for this, which on shards only some ranks would see change."""
        now = self.shards.lengths(with_text=False), self.shards.lengths(with_text=True)
        kept = vars(state).get("ringlet_lengths", [])[-len(state.history) :]
        if state.history and not state.gate_should_compute:
            if kept[-1:] == [now] and all(lengths[0] == now[0] for lengths in kept):
                return
            state.history = []
        state.ringlet_lengths = [*kept[-1:], now]
