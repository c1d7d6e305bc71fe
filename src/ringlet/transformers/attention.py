"""Ringlet's attention, as a function for transformers' attention interface."""

from typing import Any

from torch import Tensor, nn

from ..common.errors import UnsupportedError
from ..dispatch.arguments import Settings
from ..dispatch.calls import run
from ..execution.inputs import Inputs
from ..parallel.sharding import Sharding
from .visibility import Causal

NAME = "ringlet"
_REFUSED = {"position_bias", "head_mask", "output_attentions", "block_table", "indices"}


class Shards:
    """What a parallel forward passes down to its layers, as `ringlet_shards`."""

    def __init__(self, sharding: Sharding, causal: Causal | None, verdict: Tensor) -> None:
        self.sharding, self.causal, self.verdict = sharding, causal, verdict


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
    for name in _REFUSED.intersection(others):
        if others[name] is not None and others[name] is not False:
            raise UnsupportedError(
                f"{type(module).__name__} was given {name}, which Ringlet's attention doesn't "
                "take. Leave it out, or use attn_implementation='eager'."
            )
    # A module's `getattr` takes microseconds to find nothing.
    backend, quantize = module.__dict__.get("_ringlet_backend", ("auto", False))
    mask, sharding = attention_mask, None
    if ringlet_shards is not None:
        mask, sharding = ringlet_shards.causal or mask, ringlet_shards.sharding

    causal, window, dense, key_mask, documents = False, None, None, None, cu_seq_lens_q
    if isinstance(mask, Causal):
        causal, window = True, (sliding_window - 1, 0) if sliding_window else None
        key_mask, documents = mask.key_mask, mask.documents if documents is None else documents
    elif mask is not None:
        dense, documents = mask, None
    elif (
        queries := query.shape[2]
    ) > 1:  # As for torch's attention: a window would have made a mask.
        causal = bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)
        if causal and key.shape[2] > queries:  # A static cache's other keys are still to come.
            key, value = key[:, :, :queries], value[:, :, :queries]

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
    if documents is None:
        given = Inputs(query, key, value, dense, s_aux, key_mask)
        return run(given, settings, sharding)[0].transpose(1, 2), None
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
    return run(packed, settings, sharding)[0].unflatten(0, q.shape[:2]), None
