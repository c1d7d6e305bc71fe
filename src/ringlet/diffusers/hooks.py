"""The hooks that split a model's input among the ranks and gather its output."""

import inspect
from typing import Any

from torch import Tensor, nn

from ..errors import UnsupportedError
from ..parallel.same_input import check_same_input
from ..parallel.sharding import Sharding
from ..parallel.team import Team
from . import internals
from .plans import ModelPlan

# diffusers' hooks that treat each token on its own. The others, such as the first-block cache,
# decide from the tokens at hand, so that ranks would decide differently.
_HARMLESS_HOOKS = ("offload", "prefetch", "tracker", "cast", "taylorseer", "pyramid")


def attention_layers(model: nn.Module) -> dict[str, Any]:
    return {name: layer for name, layer in model.named_modules() if hasattr(layer, "processor")}


def check_shardable(model: nn.Module, plan: ModelPlan) -> None:
    """Refuse a model in which something would see only this rank's tokens."""
    for name, layer in attention_layers(model).items():
        _check_processor(name, layer.processor, plan)
    for module in model.modules():
        _check_hooks(module)


def _check_processor(name: str, processor: Any, plan: ModelPlan) -> None:
    if type(processor).__name__ not in plan.processors:
        raise UnsupportedError(
            f"{name} has a {type(processor).__name__}, which Ringlet can't shard. "
            f"Use {' or '.join(plan.processors)}, or run this model on one device."
        )


def _check_hooks(module: nn.Module) -> None:
    for hook in internals.hook_names(module):
        if not any(word in hook for word in _HARMLESS_HOOKS):
            raise UnsupportedError(
                f"The model has diffusers' hook {hook!r}, which would see only one rank's tokens. "
                "Remove it (for a cache, call `disable_cache`), or run this model on one device."
            )


class Parallelism:
    """One model's hooks, and what they tell its attention layers."""

    def __init__(self, model: nn.Module, plan: ModelPlan, team: Team, member: Any) -> None:
        self._plan, self._team = plan, team
        self._parameters = list(inspect.signature(type(model).forward).parameters)[1:]
        self._layers = attention_layers(model)
        self._blocks = [model.get_submodule(name.rpartition(".")[0]) for name in self._layers]
        self._lengths: dict[str, int] = {}
        self._sharding: Sharding | None = None
        self.member = member  # the backend of any processor that is put in later
        self.own_backends: dict[str, Any] = {}  # by layer: what to put back afterwards
        self._handles = [
            model.register_forward_pre_hook(self._split, with_kwargs=True),
            model.register_forward_hook(self._gather, prepend=True),
        ]

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        for name, layer in self._layers.items():
            if internals.config_of(layer.processor) is self:
                internals.set_config(layer.processor, None)
                if name in self.own_backends:
                    internals.set_backend(layer.processor, self.own_backends[name])

    def current_sharding(self) -> Sharding:
        if self._sharding is None:
            raise RuntimeError("A parallel model must be called as model(...), not by its forward.")
        return self._sharding

    def _split(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._check_again(model)
        given = {**dict(zip(self._parameters, args, strict=False)), **kwargs}
        lengths = {}
        for stream, dims in self._plan.streams.items():
            name, dim = next(iter(dims.items()))
            if not isinstance(given.get(name), Tensor):
                raise TypeError(f"{name} is {given.get(name)!r}. Pass the {stream} tokens.")
            lengths[stream] = given[name].shape[dim]
        if all(length < self._team.size for length in lengths.values()):
            raise ValueError(
                f"The input has {lengths} tokens, too few for {self._team.size} ranks. "
                "Use lower degrees."
            )

        whole = {name: x for name, x in given.items() if isinstance(x, Tensor)}
        for stream, dims in self._plan.streams.items():
            sharding = Sharding(self._team, lengths[stream])
            for name, dim in dims.items():
                if given.get(name) is not None:
                    given[name] = _split_argument(name, given[name], dim, sharding)
        carrier = next(iter(self._plan.streams[self._plan.output[0]]))
        whole = {carrier: whole[carrier]} | {name: whole[name] for name in sorted(whole)}
        given[carrier] = check_same_input(self._team, whole, given[carrier])
        self._lengths = lengths
        self._sharding = Sharding(self._team, tuple(lengths.values()))
        return (), given

    def _gather(self, model: nn.Module, args: Any, output: Any) -> Any:
        stream, dim = self._plan.output
        sample = output[0] if isinstance(output, tuple) else output.sample
        sample = Sharding(self._team, self._lengths[stream]).gather(sample, dim)
        return (sample, *output[1:]) if isinstance(output, tuple) else type(output)(sample=sample)

    def _check_again(self, model: nn.Module) -> None:
        """Adapters and caches can be added at any time, and they replace processors."""
        for module in [model, *self._blocks]:
            _check_hooks(module)
        for name, layer in self._layers.items():
            processor = layer.processor
            _check_processor(name, processor, self._plan)
            member = internals.backend_of(processor)
            if member is None:
                internals.set_backend(processor, self.member)
            elif not internals.is_ours(member):
                raise UnsupportedError(
                    f"{name} was set to diffusers' own backend {member!r}, which would see only "
                    "one rank's tokens. Call `set_attention_backend` on the whole model."
                )
            if internals.config_of(processor) is not self:
                internals.set_config(processor, self)


def _split_argument(name: str, value: Any, dim: int, sharding: Sharding) -> Any:
    if isinstance(value, (list, tuple)):
        return [_split_argument(name, x, dim, sharding) for x in value]
    if value.shape[dim] != sharding.length:
        raise ValueError(
            f"{name} has shape {list(value.shape)}, but its sequence has {sharding.length} tokens. "
            f"Pass them all in dimension {dim}."
        )
    return sharding.split(value, dim)
