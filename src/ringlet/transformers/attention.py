"""Ringlet's attention, as a function for transformers' attention interface."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from ..common.errors import UnsupportedError
from ..dispatch.arguments import Settings
from ..dispatch.calls import run
from ..dispatch.kept import KeptResults, is_checkpointed
from ..execution.inputs import Inputs
from ..parallel.sharding import Sharding
from .kv_cache import Step
from .visibility import Bidirectional, Causal, is_only_causal

NAME = "ringlet"
_REFUSED = {"head_mask", "output_attentions", "block_table"}
# These choose keys for a sparse kernel. A reviewed layer has put that choice in its mask too.
_SPARSE = {"indices", "block_indices"}
_RARE = _REFUSED | _SPARSE | {"position_bias", "sinks"}
# A layer that passed its trial has this attribute: whether it is causal when it has no mask, or
# None if its `is_causal` can be trusted.
TRIED = "_ringlet_causal_unmasked"


class Shards:
    """What a parallel forward passes down to its layers, as the keyword `ringlet_shards`.

    Some layers pass no keywords on. For them it is also an attribute of the mask.
    """

    def __init__(
        self,
        sharding: Sharding | None,  # None if only the cache is sharded
        causal: Causal | None,
        verdict: Tensor,
        cache_step: Step | None,
        bytes_to_keep: int = 0,
    ) -> None:
        self.sharding, self.causal, self.verdict = sharding, causal, verdict
        self.cache_step = cache_step
        self.last_tokens = 0  # If the head reads only these, the others needn't be gathered.
        self._bytes_left = bytes_to_keep
        self._kept: dict[nn.Module, KeptResults | None] = {}

    def keeping(self, layer: nn.Module, query: Tensor) -> AbstractContextManager[None]:
        """Round a layer's attention, whose result checkpointing then reuses, if there is room.

        All ranks must decide alike, so the room is counted for an equal share of the tokens.
        """
        if torch.compiler.is_compiling() or not (self.sharding and torch.is_grad_enabled()):
            return nullcontext()
        if torch._C._current_graph_task_id() != -1:  # The layer runs again, in a backward.
            kept = self._kept.get(layer)
            return kept.reusing() if kept else nullcontext()
        if layer in self._kept:  # A second call couldn't be told from the first.
            if kept := self._kept[layer]:
                kept.results.clear()
            return KeptResults().recording() if kept else nullcontext()
        batch, heads, _, size = query.shape
        tokens = self.sharding.length // self.sharding._mesh.size
        self._bytes_left -= batch * tokens * heads * size * query.element_size()
        has_room = self._bytes_left >= 0 and is_checkpointed()
        kept = self._kept[layer] = KeptResults() if has_room else None
        return kept.recording() if kept else nullcontext()


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    is_causal: bool | None = None,
    cu_seq_lens_q: Tensor | None = None,
    ringlet_shards: Shards | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    bias = row_sinks = None
    if ringlet_shards is None and isinstance(attention_mask, Tensor):
        ringlet_shards = getattr(attention_mask, "ringlet_shards", None)
    if not _RARE.isdisjoint(others):
        refuse_what_would_be_dropped(module, others, ringlet_shards is not None)
        bias, row_sinks = others.get("position_bias"), others.get("sinks")
    if dropout and not module.training:  # Some layers leave this to the function.
        dropout = 0.0
    # A module's `getattr` takes microseconds to find nothing.
    backend, quantize, routing = module.__dict__.get("_ringlet_backend", ("auto", False, None))
    mask, sharding = attention_mask, None
    if ringlet_shards is not None:
        mask, sharding = ringlet_shards.causal or mask, ringlet_shards.sharding

    causal, window, dense, key_mask, documents = False, None, None, None, cu_seq_lens_q
    if isinstance(mask, Causal):
        causal, reach = not isinstance(mask, Bidirectional), (sliding_window or 0) - 1
        window = (reach, 0 if causal else reach) if sliding_window else None
        key_mask, documents = mask.key_mask, mask.documents if documents is None else documents
    elif mask is not None and not is_only_causal(mask):
        dense, documents = mask, None
    elif (queries := query.shape[2]) > 1:  # A window would have made a mask.
        causal = mask is not None or _is_causal_unmasked(module, is_causal)
        if causal and key.shape[2] > queries:  # A static cache's other keys are still to come.
            key, value = key[:, :, :queries], value[:, :, :queries]
            bias = None if bias is None else bias[..., :queries]
    if bias is not None:
        dense = _biased(dense, bias)

    layout = "bhsd" if documents is None else "thd"
    settings = Settings(
        layout,
        scaling,
        causal,
        window,
        softcap,
        dropout,
        quantize,
        backend=backend,
        memory_order="bshd",
    )
    if ringlet_shards is not None and sharding is None and ringlet_shards.cache_step:
        new = Inputs(query, key, value, sinks=s_aux)
        out = ringlet_shards.cache_step.attend(new, key_mask, settings, sliding_window)
        return out.transpose(1, 2), None
    if routing is not None:
        settings = routing.settings(Inputs(query, key, value, dense, s_aux), sharding, settings)
    if documents is None:
        given = Inputs(query, key, value, dense, s_aux, key_mask)
        if row_sinks is not None:  # [batch, heads, queries, 1], where kernels take one for a head
            out, lse = run(given, settings._replace(return_lse=True))
            return (out * (lse[..., None] - row_sinks).sigmoid()).to(out).transpose(1, 2), None
        if ringlet_shards is None:
            return run(given, settings)[0].transpose(1, 2), None
        with ringlet_shards.keeping(module, query):
            return run(given, settings, sharding)[0].transpose(1, 2), None
    if bias is not None or row_sinks is not None:
        raise UnsupportedError(
            f"{type(module).__name__} has a position_bias or sinks for each token, which Ringlet "
            "can't combine with packed documents. Leave out cu_seq_lens_q, and pad the batch."
        )
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if sharding is not None:  # Each row is a stream, and the rows are laid end to end.
        sharding = Sharding(sharding._mesh, (sharding.length,) * len(q), sharding.order)
    packed = Inputs(
        q.flatten(0, 1),
        k.flatten(0, 1),
        v.flatten(0, 1),
        sinks=s_aux,
        key_mask=None if key_mask is None else key_mask.flatten(),
        cu_seqlens_q=documents,
        cu_seqlens_k=None if q.shape[1] == k.shape[1] else others.get("cu_seq_lens_k"),
    )
    with nullcontext() if ringlet_shards is None else ringlet_shards.keeping(module, query):
        return run(packed, settings, sharding)[0].unflatten(0, q.shape[:2]), None


def refuse_what_would_be_dropped(module: nn.Module, others: dict[str, Any], sharded: bool) -> None:
    refused = _RARE if sharded else _REFUSED if hasattr(module, TRIED) else _REFUSED | _SPARSE
    for name in refused.intersection(others):
        if others[name] is not None and others[name] is not False:
            raise UnsupportedError(
                f"{type(module).__name__} was given {name}, which Ringlet's attention doesn't "
                "take. Leave it out, or use attn_implementation='eager'."
            )


def _is_causal_unmasked(module: nn.Module, is_causal: bool | None) -> bool:
    if is_causal is None:
        is_causal = module.__dict__.get(TRIED)
    return bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)


def _biased(mask: Tensor | None, bias: Tensor) -> Tensor:
    if mask is None:
        return bias
    return torch.where(mask, bias, -torch.inf) if mask.dtype == torch.bool else bias + mask
