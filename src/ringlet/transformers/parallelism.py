"""The hooks that share a decoder's tokens among the ranks.

What a forward needs travels down in its keyword arguments, so checkpointing repeats it faithfully.
"""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers.cache_utils import Cache

from ..attachments import Attachments
from ..attachments.known import is_known_hook
from ..attachments.watch import global_tables
from ..common.errors import UnsupportedError
from ..parallel.lockstep import Lockstep
from ..parallel.mesh import Mesh
from ..parallel.sharding import Sharding, stack_over_ranks
from . import kv_cache
from .arguments import Signatures, cache_of, check_length, has_cache, name_of_cache, tokens_of
from .attention import NAME, Shards
from .generation import SharedGeneration
from .head import Head
from .hook_order import InnermostHooks
from .no_cache import NoCache, with_no_cache
from .pooler import WholePooler, pooler_of
from .stack import Traits, stack_of
from .token_arguments import HighestPosition, check_others, split_others, text_positions
from .visibility import Bidirectional, Causal, documents_of

_TRAINERS = (
    "A trainer of transformers or TRL gives each rank its own batch, unless you call "
    "ringlet.enable_parallelism(trainer, config) before train(). Then give every rank the same "
    "whole data set, and seed any shuffling of your own."
)
_LANGUAGE_MODELS = (
    "ForCausalLM.forward",
    "LMHeadModel.forward",
    "ForConditionalGeneration.forward",
)
_COMPARED = "attention_mask", "position_ids", "token_type_ids", "cu_seq_lens_q", "ringlet_labels"
_MOST_LAST_TOKENS = 64  # that are gathered on their own, for `logits_to_keep`


class Parallelism:
    def __init__(
        self, model: Any, inner: Any, mesh: Mesh, traits: Traits, shards_cache: bool
    ) -> None:
        """The user calls `model`: `inner`, the transformers model, or an adapter round it."""
        self.own_attention, self.suspended = "", False
        self.bytes_to_keep = 0  # of attention's results in a forward, for checkpointing to reuse
        self._decoder = decoder = stack_of(inner)
        self._mesh, self._config, self._inner, self._traits = mesh, decoder.config, inner, traits
        self._shards_cache = shards_cache and mesh.size > 1
        self._owes_cache = False  # in the forward that is running now
        # The head runs on shards only when the labels are split.
        self._in_decoder, self._in_head = Attachments(model, mesh), Attachments(model, mesh)
        self._in_decoder.layout.rows_are_tokens = self._in_head.layout.rows_are_tokens = True
        self._lockstep, self._highest = Lockstep(model, mesh), HighestPosition(decoder)
        self._signatures, self._name_of_cache = Signatures(decoder), name_of_cache(decoder)
        self._handles = [
            InnermostHooks(decoder, self._split, self._finish),
            self._lockstep.attach(decoder, self._is_shared),
            self._highest,
        ]
        self.head = self._pooler = None
        if pooler := pooler_of(decoder):
            self._pooler = WholePooler(pooler, self._in_decoder.layout)
            self._handles.append(self._pooler)
        is_language_model = type(inner).forward.__qualname__.endswith(_LANGUAGE_MODELS)
        if is_language_model and traits.head_takes_shards:
            self.head = Head(model, inner, mesh, self._lockstep, self._sharding)
            self._handles.append(self.head)
        if self._shards_cache and inner.can_generate():
            self._handles.append(SharedGeneration(inner, mesh))

    def remove(self) -> None:
        for handle in (*self._handles, self._in_decoder, self._in_head):
            handle.remove()

    def _is_shared(self, args: Any, kwargs: dict[str, Any]) -> bool:
        """Whether every rank makes this call. One rank alone may generate, with a whole cache."""
        given = self._signatures.named(self._decoder, args, kwargs)
        if self.suspended or tokens_of(given)[1] is None:
            return False
        return self._shards_cache or not has_cache(given)

    def _compare_with_peers(self, given: dict[str, Any]) -> Tensor:
        names = tokens_of(given)[0], *_COMPARED
        tensors = {x: given[x] for x in names if torch.is_tensor(given.get(x))}
        if isinstance(masks := given.get("attention_mask"), dict):  # one for each type of layer
            for kind, mask in masks.items():
                found = vars(mask) if isinstance(mask, Causal) else {"mask": mask}
                tensors |= {f"{kind}'s {x}": y for x, y in found.items() if torch.is_tensor(y)}
        settings: dict[str, Any] = {
            x: True for x, value in given.items() if x.startswith("output_") and value
        }
        if sparsity := self._inner.__dict__.get("_ringlet_sparsity"):
            settings["the sparsity"] = sparsity
        if kv_cache.is_sharded(cache := cache_of(given)):
            settings["the cache's length"] = cache.get_seq_length()
        try:
            return self._lockstep.compare(tensors, settings)
        except ValueError as error:
            may_be_a_trainer = self._decoder.training or "forward" in vars(self._inner)
            if may_be_a_trainer and "different weights" not in str(error):
                error.args = (f"{error} {_TRAINERS}",)
            raise

    def _sharding(self, given: dict[str, Any]) -> Sharding | None:
        """None for a call that every rank runs whole."""
        tokens = tokens_of(given)[1]
        if self.suspended or tokens is None or tokens.shape[1] < 2 * self._mesh.size:
            return None
        if has_cache(given) and not self._shards_cache:
            if self._mesh.size > 1:
                warnings.warn(
                    "A call with a cache, as `generate` makes, runs whole on every rank. To share "
                    "it, pass use_cache=False, or give the ParallelConfig shard_kv_cache=True.",
                    stacklevel=1,
                )
            return None
        if (cache := cache_of(given)) is not None and cache.get_seq_length():
            return None
        order = "zigzag" if self._mesh.ring.size > 1 and self._traits.is_causal else "contiguous"
        return Sharding(self._mesh, tokens.shape[1], order)

    def _split(self, decoder: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        given = self._signatures.named(decoder, args, kwargs)
        last_tokens = given.pop("ringlet_last_tokens", 0)
        if isinstance(cache := cache_of(given), NoCache):
            cache.refuse()
        may_cache = self._traits.has_cache and not has_cache(given)
        self._owes_cache = may_cache and _would_cache(decoder, given)
        if not has_cache(given):
            given["use_cache"] = False
        sharding, is_shared = self._sharding(given), self._is_shared((), given)
        self._in_decoder.layout.is_sharded = sharding is not None
        self._in_head.layout.is_sharded = "ringlet_labels" in given
        self._highest.note(None)
        if self._pooler:
            self._pooler.shards = None
        if sharding is None and not (is_shared and has_cache(given)):
            if is_shared:  # A peer may have more tokens, and wait for this rank.
                self._compare_with_peers(given)
            return (), given
        step = self._step_in_cache(given, sharding) if has_cache(given) else None
        self._check(given, step.earlier if step else 0)
        if sharding is not None:
            self._watch_attachments(sharding, "ringlet_labels" in given)
        verdict = self._compare_with_peers(given)

        mask = self._described_mask(given)
        shards = Shards(sharding, mask, verdict, step, self.bytes_to_keep)
        given |= self._for_the_layers(given, shards)
        if self._pooler:
            self._pooler.shards = shards
        if sharding is not None:
            given |= self._shards_of(given, sharding)
        if step:  # Only now that nothing can refuse the call may its cache be written.
            is_few = sharding and last_tokens <= min(_MOST_LAST_TOKENS, sharding.length)
            shards.last_tokens = last_tokens if is_few else 0
            for layer in cache_of(given).layers:
                layer.step = step
        return (), given

    def _for_the_layers(self, given: dict[str, Any], shards: Shards) -> dict[str, Any]:
        tokens, (mask, positions) = tokens_of(given)[1], _mask_and_positions(given)
        if positions is None:
            cached = shards.cache_step.earlier if shards.cache_step else 0
            padding = mask.to(tokens.device) if _is_padding(mask) else None
            positions = self._traits.numbering(tokens, padding, cached, self._config)
        if shards.causal:  # transformers builds no mask if it is given one of four dimensions.
            mask = tokens.new_empty((0, 0, 0, 0))
        if not self._traits.passes_keywords:
            mask = mask.view_as(mask)
            mask.ringlet_shards = shards
        changes = {"position_ids": positions, "attention_mask": mask, "ringlet_shards": shards}
        if "logits_to_keep" in self._signatures.of(self._decoder):
            changes["logits_to_keep"] = 0  # Gemma 4 would drop the other tokens half way.
        return changes

    def _check(self, given: dict[str, Any], cached: int) -> None:
        is_causal = given.get("is_causal")
        if self._config._attn_implementation != NAME or is_causal not in (
            None,
            self._traits.is_causal,
        ):
            raise UnsupportedError(
                f"attn_implementation is {self._config._attn_implementation!r} and is_causal is "
                f"{is_causal}, but a parallel model needs Ringlet's attention, and its own mask. "
                "Call ringlet.disable_parallelism(model) first."
            )
        if self._decoder.training and self._mesh.size > 1 and self._traits.why_no_training:
            raise UnsupportedError(
                f"This parallel {type(self._inner).__name__} is in training mode, and "
                f"{self._traits.why_no_training}, or call model.eval()."
            )
        tokens, (mask, positions) = tokens_of(given)[1], _mask_and_positions(given)
        check_length("attention_mask", mask if _is_padding(mask) else None, tokens, cached)
        has_axes = positions is not None and positions.dim() == 3  # of an image
        check_length("position_ids", positions[0] if has_axes else positions, tokens)
        check_others(given, self._signatures.of(self._decoder), tokens)

    def _watch_attachments(self, sharding: Sharding, has_labels: bool) -> None:
        if not torch.compiler.is_compiling():
            self._in_decoder.layout.length = self._in_head.layout.length = sharding.length
        self._in_decoder.refresh(self._decoder.children())
        if has_labels:
            base = self._inner.base_model
            heads = [x for x in self._inner.children() if x is not base]
            around = [] if base is self._decoder else [base]
            self._in_head.refresh(heads, outputs=[self._decoder, *around])

    def _described_mask(self, given: dict[str, Any]) -> Causal | None:
        """None for a dense mask, which goes down as it is."""
        tokens, (mask, positions) = tokens_of(given)[1], _mask_and_positions(given)
        kind = Causal if self._traits.is_causal else Bidirectional
        if _is_padding(mask):
            # In decoding, one wait for the device spares each layer two slower calls.
            is_whole = has_cache(given) and bool(mask.all())
            return kind(None if is_whole else mask.to(tokens.device, torch.bool))
        if mask is not None:
            return None
        positions = text_positions(positions)
        may_be_packed = self._traits.reads_documents or given.get("position_ids") is not positions
        if positions is None or has_cache(given) or not may_be_packed:
            return kind()
        return kind(documents=documents_of(positions.expand(len(tokens), -1).diff() == 1))

    def _shards_of(self, given: dict[str, Any], sharding: Sharding) -> dict[str, Any]:
        (name, tokens), positions = tokens_of(given), given["position_ids"]
        self._highest.note(positions)
        shards = split_others(given, self._signatures.of(self._decoder), sharding)
        shards["position_ids"] = sharding.split(positions, positions.dim() - 1)
        words = getattr(self._decoder, "embed_tokens", None)
        if name == "input_ids" and words is not None and "neftune_noise_alpha" in vars(words):
            shards[name], name, tokens = None, "inputs_embeds", self._embed_whole(tokens)
        return shards | {name: sharding.split(tokens, 1)}

    def _step_in_cache(self, given: dict[str, Any], sharding: Sharding | None) -> kv_cache.Step:
        """It leaves a sharded cache among the arguments."""
        mask, tokens = given.get("attention_mask"), tokens_of(given)[1]
        is_packed = given.get("cu_seq_lens_q") is not None
        if is_packed or not (mask is None or _is_padding(mask)):
            raise UnsupportedError(
                f"A call with a cache has {'cu_seq_lens_q' if is_packed else 'a dense mask'}, but "
                "shard_kv_cache is True. Pass an attention_mask of [batch, tokens], and leave out "
                "cache_implementation."
            )
        cache = kv_cache.sharded(cache_of(given), self._config, self._mesh)
        given.pop("past_key_values", None)
        given[self._name_of_cache] = cache
        return kv_cache.Step(self._mesh, cache.get_seq_length(), tokens.shape[1], sharding)

    def _embed_whole(self, ids: Tensor) -> Tensor:
        """NEFTune scales its noise by the number of tokens."""
        self._in_decoder.layout.is_sharded = False
        embeddings = self._decoder.embed_tokens(ids)
        self._in_decoder.layout.is_sharded = True
        return embeddings

    def _finish(self, decoder: nn.Module, args: Any, given: dict[str, Any], output: Any) -> Any:
        shards = given.get("ringlet_shards")
        if is_sharded := shards is not None and shards.sharding is not None:
            output = self._gather(shards, given, output)
        if not (torch.compiler.is_compiling() or self._in_decoder.is_idle):
            # Checkpointing runs layers again in backward, perhaps after other forwards.
            for x in tree_leaves(output):
                if isinstance(x, Tensor) and x.requires_grad:
                    x.register_hook(functools.partial(self._return_to, is_sharded))
        return with_no_cache(output) if self._owes_cache else output

    def _return_to(self, is_sharded: bool, gradient: Tensor) -> None:
        self._in_decoder.layout.is_sharded = is_sharded

    def _gather(self, shards: Any, given: dict[str, Any], output: Any) -> Any:
        def gather(x: Tensor) -> Tensor:
            if x.dim() == 3:
                return shards.sharding.gather(x, 1)
            rows = x.unflatten(0, (-1, shards.sharding.local_length))  # a router's logits
            return shards.sharding.gather(rows, 1).flatten(0, 1)

        first, *rest = output if isinstance(output, tuple) else output.values()
        first, pooled = first * shards.verdict, [rest.pop(0)] if self._pooler else []
        if shards.last_tokens and not (rest[1:] or self._is_watched()):
            first = _last_tokens(first, shards.sharding, shards.last_tokens)
        elif "ringlet_labels" not in given:
            first = gather(first)
        values = [
            first,
            *pooled,
            *(x if isinstance(x, Cache) else tree_map_only(Tensor, gather, x) for x in rest),
        ]
        if isinstance(output, tuple):
            return tuple(values)
        return type(output)(**dict(zip(output.keys(), values, strict=True)))

    def _is_watched(self) -> bool:
        """Whether a user's hook sees the decoder's output, which must then be whole."""
        hooks = [
            *self._decoder._forward_hooks.values(),
            *global_tables()["_forward_hooks"].values(),
        ]
        return not all(map(is_known_hook, hooks))


def _mask_and_positions(given: dict[str, Any]) -> tuple[Any, Any]:
    return given.get("attention_mask"), given.get("position_ids")


def _is_padding(mask: Any) -> bool:
    return isinstance(mask, Tensor) and mask.dim() == 2


def _would_cache(decoder: Any, given: dict[str, Any]) -> bool:
    """Whether the untouched model would return a cache because its config says so."""
    checkpoints = (
        getattr(decoder, "gradient_checkpointing", False)
        and decoder.training
        and torch.is_grad_enabled()
    )
    return given.get("use_cache") is None and bool(decoder.config.use_cache) and not checkpoints


def _last_tokens(x: Tensor, sharding: Sharding, count: int) -> Tensor:
    """The end of the sequence, on every rank. Each token is a sum over ranks of it and zeros."""
    with torch.device("cpu"):
        places = sharding.positions - (sharding.length - count)
    own = places[places >= 0].to(x.device)  # Positions rise, so these are the shard's last.
    share = x.new_zeros(len(x), count, x.shape[2]).index_copy(1, own, x[:, x.shape[1] - len(own) :])
    return stack_over_ranks(share, sharding._mesh).sum(0)
