"""The hooks that share a decoder's tokens among the ranks.

What a forward needs travels down in its keyword arguments, so checkpointing repeats it faithfully.
"""

import inspect
import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..common.errors import UnsupportedError
from ..parallel.lockstep import Lockstep
from ..parallel.mesh import Mesh
from ..parallel.sharding import Sharding
from .attention import NAME, Shards
from .visibility import Causal, documents_of

_IGNORED = -100  # a label that doesn't count


class Parallelism:
    def __init__(self, model: Any, inner: Any, mesh: Mesh, own_attention: str) -> None:
        """The user calls `model`: `inner`, the transformers model, or an adapter round it."""
        self.own_attention, self.suspended = own_attention, False
        self._mesh, self._config = mesh, inner.config
        self._decoder = decoder = inner.base_model
        self._lockstep = Lockstep(model, mesh)
        self._handles = [
            decoder.register_forward_pre_hook(self._split, with_kwargs=True),
            decoder.register_forward_hook(self._gather, with_kwargs=True, prepend=True),
            self._lockstep.attach(decoder, self._is_shared),
            decoder.rotary_emb.register_forward_hook(_cut_to_shard),
        ]
        if type(inner).forward.__qualname__.endswith("ForCausalLM.forward"):
            self._handles += [
                model.register_forward_pre_hook(self._split_labels, with_kwargs=True),
                model.register_forward_hook(self._average_loss, with_kwargs=True, prepend=True),
            ]
        kinds = {type(model), type(decoder)}
        self._parameters = {
            kind: list(inspect.signature(kind.forward).parameters) for kind in kinds
        }

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _named(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        # FSDP2 gives a module a new subclass.
        names = next(names for kind, names in self._parameters.items() if isinstance(module, kind))
        return {**dict(zip(names[1:], args, strict=False)), **kwargs}

    def _is_shared(self, args: Any, kwargs: dict[str, Any]) -> bool:
        """Whether every rank makes this call. One rank alone may generate."""
        given = self._named(self._decoder, args, kwargs)
        return not (self.suspended or _tokens(given)[1] is None or _has_cache(given))

    def _compare_with_peers(self, given: dict[str, Any]) -> Tensor:
        names = (_tokens(given)[0], "attention_mask", "position_ids", "cu_seq_lens_q")
        tensors = {x: given[x] for x in (*names, "ringlet_labels") if torch.is_tensor(given.get(x))}
        settings = {x: True for x, value in given.items() if x.startswith("output_") and value}
        return self._lockstep.compare(tensors, settings)

    def _sharding(self, given: dict[str, Any]) -> Sharding | None:
        """None for a call that every rank runs whole."""
        tokens = _tokens(given)[1]
        if self.suspended or tokens is None or tokens.shape[1] < 2 * self._mesh.size:
            return None
        if _has_cache(given):
            warnings.warn(
                "A call with a cache, as `generate` makes, runs whole on every rank. "
                "Pass use_cache=False to share it among them.",
                stacklevel=1,
            )
            return None
        order = "zigzag" if self._mesh.ring.size > 1 else "contiguous"
        return Sharding(self._mesh, tokens.shape[1], order)

    def _split(self, decoder: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        given = self._named(decoder, args, kwargs)
        if not _has_cache(given):
            given["use_cache"] = False
        if (sharding := self._sharding(given)) is None:
            if self._is_shared((), given):  # A peer may have more tokens, and wait for this rank.
                self._compare_with_peers(given)
            return (), given
        if self._config._attn_implementation != NAME or given.get("is_causal") is False:
            raise UnsupportedError(
                f"attn_implementation is {self._config._attn_implementation!r} and is_causal is "
                f"{given.get('is_causal')}, but a parallel model needs Ringlet's causal attention. "
                "Call ringlet.disable_parallelism(model) first."
            )
        name, tokens = _tokens(given)
        mask: Any = given.get("attention_mask")
        positions = given.get("position_ids")
        is_padding = isinstance(mask, Tensor) and mask.dim() == 2
        _check_length("attention_mask", mask if is_padding else None, tokens)
        _check_length("position_ids", positions, tokens)
        verdict = self._compare_with_peers(given)

        causal = None  # A dense mask goes down as it is.
        if is_padding:
            causal = Causal(key_mask=mask.to(tokens.device, torch.bool))
        elif mask is None and positions is not None:
            causal = Causal(documents=documents_of(positions.expand(len(tokens), -1).diff() == 1))
        elif mask is None:
            causal = Causal()
        if causal is not None:  # transformers builds no mask if it is given one of four dimensions.
            given["attention_mask"] = tokens.new_empty((0, 0, 0, 0))
        if positions is None:
            positions = torch.arange(sharding.length, device=tokens.device)[None]
        # Dynamic rotary embeddings scale by the highest position, so every rank must see it.
        highest = positions.amax(1, keepdim=True)
        given["position_ids"] = torch.cat([sharding.split(positions, 1), highest], 1)
        given[name] = sharding.split(tokens, 1)
        return (), given | {"ringlet_shards": Shards(sharding, causal, verdict)}

    def _gather(self, decoder: nn.Module, args: Any, given: dict[str, Any], output: Any) -> Any:
        if (shards := given.get("ringlet_shards")) is None:
            return output

        def gather(x: Tensor) -> Tensor:
            if x.dim() == 3:
                return shards.sharding.gather(x, 1)
            rows = x.unflatten(0, (-1, shards.sharding.local_length))  # a router's logits
            return shards.sharding.gather(rows, 1).flatten(0, 1)

        first, *rest = output if isinstance(output, tuple) else output.values()
        first = first * shards.verdict
        first = first if "ringlet_labels" in given else gather(first)
        values = [first, *tree_map_only(Tensor, gather, rest)]
        if isinstance(output, tuple):
            return tuple(values)
        return type(output)(**dict(zip(output.keys(), values, strict=True)))

    def _split_labels(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        given = self._named(model, args, kwargs)
        kept = given.get("logits_to_keep", 0)
        if given.get("labels") is None or isinstance(kept, Tensor) or kept:
            return None
        if (sharding := self._sharding(given)) is None:
            return None
        ignored, labels = given.get("ignore_index", _IGNORED), given.get("shift_labels")
        if labels is None:
            labels = F.pad(given["labels"][:, 1:], (0, 1), value=ignored)
        try:
            _check_length("labels", labels, _tokens(given)[1])
        except ValueError as error:
            self._lockstep.refuse(error)
            raise
        items = given.get("num_items_in_batch")
        items = (labels != ignored).sum() if items is None else items
        local = sharding.split(labels, 1)
        # So the ranks' losses average to the whole one, however the labels fall among them.
        given["num_items_in_batch"] = items / self._mesh.size
        return (), given | {"labels": local, "shift_labels": local, "ringlet_labels": labels}

    def _average_loss(self, model: nn.Module, args: Any, given: dict[str, Any], output: Any) -> Any:
        if "ringlet_labels" not in given:
            return output
        loss = Sharding(self._mesh, self._mesh.size).gather(output[0][None], 0).mean()
        # The logits are a shard's, which would be mistaken for the whole.
        if isinstance(output, tuple):
            return (loss, *(None if getattr(x, "ndim", 0) == 3 else x for x in output[1:]))
        return type(output)(**{**output, "loss": loss, "logits": None})


def _tokens(given: dict[str, Any]) -> tuple[str, Any]:
    name = "inputs_embeds" if given.get("input_ids") is None else "input_ids"
    return name, given.get(name)


def _has_cache(given: dict[str, Any]) -> bool:
    caches = given.get("past_key_values"), given.get("cache")
    return bool(given.get("use_cache")) or any(cache is not None for cache in caches)


def _check_length(name: str, x: Tensor | None, tokens: Tensor) -> None:
    if x is not None and (x.dim() != 2 or x.shape[1] != tokens.shape[1]):
        raise ValueError(
            f"{name} has shape {list(x.shape)}, but the input has {tokens.shape[1]} tokens. "
            "Pass it whole, as [batch, tokens]."
        )


def _cut_to_shard(rotary: nn.Module, args: Any, angles: tuple[Tensor, ...]) -> Any:
    """Drop the highest position, which `_split` added."""
    return tuple([x[:, : args[0].shape[1]] for x in angles])
