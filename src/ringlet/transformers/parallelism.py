"""The hooks that share a decoder's tokens among the ranks.

What a forward needs travels down in its keyword arguments, so checkpointing repeats it faithfully.
"""

import functools
import inspect
import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers.loss.loss_utils import ForCausalLMLoss

from ..attachments import Attachments
from ..attachments.known import forward_of, home_of
from ..common.errors import UnsupportedError
from ..parallel.lockstep import Lockstep
from ..parallel.mesh import Mesh
from ..parallel.sharding import Sharding
from .attention import NAME, Shards
from .hook_order import InnermostHooks
from .no_cache import NoCache, with_no_cache
from .visibility import Causal, documents_of

_IGNORED = -100  # a label that doesn't count
_TRAINERS = (
    "The trainers of transformers and TRL give each rank its own batch, so they can't train a "
    "parallel model. Call ringlet.disable_parallelism(model) before train(), or write a loop that "
    "gives every rank the same batch."
)


class Parallelism:
    def __init__(self, model: Any, inner: Any, mesh: Mesh, own_attention: str) -> None:
        """The user calls `model`: `inner`, the transformers model, or an adapter round it."""
        self.own_attention, self.suspended = own_attention, False
        self._mesh, self._config, self._inner = mesh, inner.config, inner
        self._decoder = decoder = inner.base_model
        self._owes_cache = False  # in the forward that is running now
        # The head runs on shards only when the labels are split.
        self._in_decoder, self._in_head = Attachments(model, mesh), Attachments(model, mesh)
        self._in_decoder.layout.rows_are_tokens = self._in_head.layout.rows_are_tokens = True
        self._lockstep = Lockstep(model, mesh)
        self._handles = [
            InnermostHooks(decoder, self._split, self._finish),
            self._lockstep.attach(decoder, self._is_shared),
            decoder.rotary_emb.register_forward_hook(_cut_to_shard),
        ]
        if type(inner).forward.__qualname__.endswith("ForCausalLM.forward"):
            self._handles.append(InnermostHooks(model, self._split_labels, self._average_loss))
        kinds = {type(model), type(decoder)}
        self._parameters = {
            kind: list(inspect.signature(kind.forward).parameters) for kind in kinds
        }

    def remove(self) -> None:
        for handle in (*self._handles, self._in_decoder, self._in_head):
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
        settings: dict[str, Any] = {
            x: True for x, value in given.items() if x.startswith("output_") and value
        }
        if sparsity := self._inner.__dict__.get("_ringlet_sparsity"):
            settings["the sparsity"] = sparsity
        try:
            return self._lockstep.compare(tensors, settings)
        except ValueError as error:
            may_be_a_trainer = self._decoder.training or not self._has_own_head()
            if may_be_a_trainer and "different weights" not in str(error):
                error.args = (f"{error} {_TRAINERS}",)
            raise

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

    def _split(self, decoder: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        given = self._named(decoder, args, kwargs)
        for cache in _caches(given):
            if isinstance(cache, NoCache):
                cache.refuse()
        self._owes_cache = not _has_cache(given) and _would_cache(decoder, given)
        if not _has_cache(given):
            given["use_cache"] = False
        sharding = self._sharding(given)
        self._in_decoder.layout.is_sharded = sharding is not None
        self._in_head.layout.is_sharded = "ringlet_labels" in given
        if sharding is None:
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
        if not torch.compiler.is_compiling():
            self._in_decoder.layout.length = self._in_head.layout.length = sharding.length
        self._in_decoder.refresh(decoder.children())
        if "ringlet_labels" in given:
            self._in_head.refresh([self._inner.lm_head], outputs=[decoder])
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
        if name == "input_ids" and "neftune_noise_alpha" in vars(decoder.embed_tokens):
            given[name], name, tokens = None, "inputs_embeds", self._embed_whole(tokens)
        given[name] = sharding.split(tokens, 1)
        return (), given | {"ringlet_shards": Shards(sharding, causal, verdict)}

    def _embed_whole(self, ids: Tensor) -> Tensor:
        """NEFTune scales its noise by the number of tokens."""
        self._in_decoder.layout.is_sharded = False
        embeddings = self._decoder.embed_tokens(ids)
        self._in_decoder.layout.is_sharded = True
        return embeddings

    def _finish(self, decoder: nn.Module, args: Any, given: dict[str, Any], output: Any) -> Any:
        if (shards := given.get("ringlet_shards")) is not None:
            output = self._gather(shards, given, output)
        if not (torch.compiler.is_compiling() or self._in_decoder.is_idle):
            # Checkpointing runs layers again in backward, perhaps after other forwards.
            for x in tree_leaves(output):
                if isinstance(x, Tensor) and x.requires_grad:
                    x.register_hook(functools.partial(self._return_to, shards is not None))
        return with_no_cache(output) if self._owes_cache else output

    def _return_to(self, is_sharded: bool, gradient: Tensor) -> None:
        self._in_decoder.layout.is_sharded = is_sharded

    def _gather(self, shards: Shards, given: dict[str, Any], output: Any) -> Any:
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

    def _has_own_head(self) -> bool:
        """TRL and Liger replace the forward, and shift the labels themselves."""
        return home_of(forward_of(self._inner)).startswith("transformers.models.")

    def _takes_split_labels(self, model: Any) -> bool:
        """Any other head or loss gets the whole hidden states, and the labels as they are."""
        if model is not self._inner and model.active_peft_config.is_prompt_learning:
            return False  # PEFT is about to put tokens and labels in front.
        return self._has_own_head() and self._inner.loss_function is ForCausalLMLoss

    def _split_labels(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        given = self._named(model, args, kwargs)
        kept = given.get("logits_to_keep", 0)
        if given.get("labels") is None or isinstance(kept, Tensor) or kept:
            return None
        if not self._takes_split_labels(model) or (sharding := self._sharding(given)) is None:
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


def _caches(given: dict[str, Any]) -> tuple[Any, Any]:
    return given.get("past_key_values"), given.get("cache")


def _has_cache(given: dict[str, Any]) -> bool:
    return bool(given.get("use_cache")) or any(cache is not None for cache in _caches(given))


def _would_cache(decoder: Any, given: dict[str, Any]) -> bool:
    """Whether the untouched model would return a cache because its config says so."""
    checkpoints = decoder.gradient_checkpointing and decoder.training and torch.is_grad_enabled()
    return given.get("use_cache") is None and bool(decoder.config.use_cache) and not checkpoints


def _check_length(name: str, x: Tensor | None, tokens: Tensor) -> None:
    if x is not None and (x.dim() != 2 or x.shape[1] != tokens.shape[1]):
        raise ValueError(
            f"{name} has shape {list(x.shape)}, but the input has {tokens.shape[1]} tokens. "
            "Pass it whole, as [batch, tokens]."
        )


def _cut_to_shard(rotary: nn.Module, args: Any, angles: tuple[Tensor, ...]) -> Any:
    """Drop the highest position, which `_split` added."""
    return tuple([x[:, : args[0].shape[1]] for x in angles])
