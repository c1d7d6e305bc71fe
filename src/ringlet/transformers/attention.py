"""Ringlet's attention, as a function for transformers' attention interface."""

from typing import Any

from torch import Tensor, nn

from ..common.errors import UnsupportedError
from ..dispatch.calls import attention
from ..parallel.sharding import Sharding
from .visibility import Causal

NAME = "ringlet"
_REFUSED = ("position_bias", "head_mask", "output_attentions", "block_table", "indices")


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
    for name in _REFUSED:
        if others.get(name) is not None and others[name] is not False:
            raise UnsupportedError(
                f"{type(module).__name__} was given {name}, which Ringlet's attention doesn't "
                "take. Leave it out, or use attn_implementation='eager'."
            )
    backend, quantize = getattr(module, "_ringlet_backend", ("auto", False))
    options: dict[str, Any] = {"scale": scaling, "softcap": softcap, "sinks": s_aux}
    options |= {"dropout_p": dropout, "backend": backend, "quantize": quantize}
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    mask, sharding = attention_mask, None
    if ringlet_shards is not None:
        mask, sharding = ringlet_shards.causal or mask, ringlet_shards.sharding

    if isinstance(mask, Tensor):
        return attention(q, k, v, mask=mask, sharding=sharding, **options), None
    if mask is None:  # As for torch's attention: a window would have made a mask.
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        options["causal"], mask = causal and q.shape[1] > 1, Causal()
        if options["causal"]:  # A static cache's other keys are still to come.
            k, v = k[:, : q.shape[1]], v[:, : q.shape[1]]
    else:
        options |= {"causal": True, "window": sliding_window and (sliding_window - 1, 0)}

    documents = mask.documents if cu_seq_lens_q is None else cu_seq_lens_q
    if documents is None:
        return attention(q, k, v, key_mask=mask.key_mask, sharding=sharding, **options), None
    if sharding is not None:  # Each row is a stream, and the rows are laid end to end.
        sharding = Sharding(sharding._mesh, (sharding.length,) * len(q), sharding.order)
    out = attention(
        *(x.flatten(0, 1) for x in (q, k, v)),
        layout="thd",
        cu_seqlens_q=documents,
        cu_seqlens_k=None if q.shape[1] == k.shape[1] else others.get("cu_seq_lens_k"),
        key_mask=None if mask.key_mask is None else mask.key_mask.flatten(),
        sharding=sharding,
        **options,
    )
    return out.unflatten(0, q.shape[:2]), None
