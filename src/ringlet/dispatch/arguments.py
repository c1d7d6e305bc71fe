"""From the arguments of `attention` to `Inputs` and `Options`.

This runs on every call, and `torch.compile` traces it. Checks on shapes and dtypes are in
`checks.py`, and run only when those are new.
"""

import math
import os
import threading
from typing import Any

import torch
from torch import Tensor

from ..common.memory import swap_layout
from ..execution.inputs import Inputs, Options
from ..parallel.sharding import Sharding
from ..quantization import FP8

_DIMENSIONS = {"bshd": 4, "bhsd": 4, "sbhd": 4, "thd": 3}
_UNSHARDED = ("", 1, "ring", (), "contiguous", (), "contiguous")


class _Defaults(threading.local):
    def __init__(self) -> None:
        self.backend: str | None = None  # set by `use_backend`


defaults = _Defaults()


def default_backend() -> str:
    return defaults.backend or os.environ.get("RINGLET_BACKEND") or "auto"


def normalize(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: str = "bshd",
    scale: float | None = None,
    causal: bool = False,
    window: Any = None,
    key_mask: Tensor | None = None,
    mask: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    seed: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    quantize: bool | str = False,
    deterministic: bool = False,
    return_lse: bool = False,
    backend: str = "auto",
    sharding: Any = None,
    top_left: bool = False,
) -> tuple[Inputs, Options]:
    """It takes the arguments of `attention` in their order. `top_left` is torch's `is_causal`."""
    descales = q_descale, k_descale, v_descale
    _check_qkv(q, k, v, layout)
    _check_others((mask, sinks, key_mask, cu_seqlens_q, cu_seqlens_k, *descales, seed))

    memory_order = layout
    if layout == "thd":
        if cu_seqlens_q is None:
            raise ValueError("layout='thd' needs cu_seqlens_q: the sequences' running totals.")
        cu_seqlens_k = cu_seqlens_q if cu_seqlens_k is None else cu_seqlens_k
        q, k, v, memory_order = q[None], k[None], v[None], "bshd"
        key_mask = key_mask[None] if key_mask is not None and key_mask.dim() == 1 else key_mask
    elif not (cu_seqlens_q is cu_seqlens_k is max_seqlen_q is max_seqlen_k is None):
        raise ValueError(
            f"cu_seqlens and max_seqlen describe packed input, but layout is {layout!r}. "
            "Pass layout='thd' and tensors of [tokens, heads, size]."
        )
    elif layout != "bshd":
        q, k, v = swap_layout(q, layout), swap_layout(k, layout), swap_layout(v, layout)
        # Models often pass a transposed view, and transpose the output back.
        memory_order = "bshd" if layout == "bhsd" and q.stride(1) > q.stride(2) else layout
    if mask is not None and mask.dim() < 4:
        mask = mask[(None,) * (4 - mask.dim())]
    if torch._C._is_any_autocast_enabled():
        q, k, v = _autocast(q), _autocast(k), _autocast(v)

    if scale is not None:
        scale = _number("scale", scale, -math.inf, math.inf, "finite")
        if scale <= 0:  # Kernels scale a row's maximum, which must stay its maximum.
            sign, scale = (-1, -scale) if scale else (0, 1.0)
            if q.dtype == FP8:
                own = q.new_ones((), dtype=torch.float32) if q_descale is None else q_descale
                descales = own * sign, k_descale, v_descale
            else:
                q = q * sign
    if softcap is not None:  # As in FlashAttention, 0 means no cap.
        softcap = _number("softcap", softcap, 0, math.inf, "positive and finite, or None") or None
    if not (isinstance(dropout_p, float) and dropout_p == 0):
        dropout_p = _number("dropout_p", dropout_p, 0, 1, "from 0 to 1")
    if not isinstance(backend, str):
        raise TypeError(f"backend is {backend!r}. Pass a name, such as 'auto'.")
    if backend == "auto":
        backend = default_backend()

    recording = torch.is_grad_enabled()
    mask_requires_grad = recording and mask is not None and mask.requires_grad
    requires_grad = mask_requires_grad or (
        recording
        and (
            q.requires_grad
            or k.requires_grad
            or v.requires_grad
            or (sinks is not None and sinks.requires_grad)
            or (q.dtype == FP8 and any(x is not None and x.requires_grad for x in descales))
        )
    )
    seed = seed if dropout_p else None
    left, right = (None, None) if window is None else _window(window)
    inputs = Inputs(q, k, v, mask, sinks, key_mask, cu_seqlens_q, cu_seqlens_k, *descales, seed)
    return inputs, Options(
        scale,
        bool(causal),
        top_left,
        left,
        right,
        softcap,
        dropout_p,
        quantize_mode(quantize) if quantize else "",
        bool(deterministic) or torch.are_deterministic_algorithms_enabled(),
        cu_seqlens_q is cu_seqlens_k,
        memory_order,
        bool(return_lse),
        requires_grad,
        mask_requires_grad,
        backend,
        *(_UNSHARDED if sharding is None else _sharding(sharding, q, k)),
    )


def _check_qkv(q: Any, k: Any, v: Any, layout: str) -> None:
    if (dimensions := _DIMENSIONS.get(layout)) is None:
        raise ValueError(f"layout is {layout!r}. Use 'bshd', 'bhsd', 'sbhd' or 'thd'.")
    for name, x in (("q", q), ("k", k), ("v", v)):
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} is a {type(x).__name__}. Pass a tensor.")
        if x.ndim != dimensions:
            raise ValueError(
                f"{name} has shape {list(x.shape)}, but layout={layout!r} has "
                f"{dimensions} dimensions. Reshape it, or choose another layout."
            )


def _check_others(others: tuple[Any, ...]) -> None:
    for x in others:
        if x is not None and not isinstance(x, Tensor):
            name = next(n for n, y in zip(Inputs._fields[3:], others, strict=True) if y is x)
            raise TypeError(f"{name} is a {type(x).__name__}. Pass a tensor.")


def _autocast(x: Tensor) -> Tensor:
    kind = x.device.type
    if torch.is_autocast_enabled(kind) and x.is_floating_point() and x.element_size() in (2, 4):
        return x.to(torch.get_autocast_dtype(kind))
    return x


def _number(name: str, value: Any, least: float, most: float, rule: str) -> float:
    if not isinstance(value, (int, float)):
        raise TypeError(f"{name} is {value!r}. Pass a Python number.")
    if not (least <= value <= most and abs(value) < 1e38):
        raise ValueError(f"{name} is {value}. It must be {rule}.")
    return float(value)


def quantize_mode(quantize: Any) -> str:
    """As `Options` has it."""
    if quantize not in (False, True, "always"):
        raise ValueError(f"quantize is {quantize!r}. Pass False, True or 'always'.")
    return "always" if quantize == "always" else "if it gains" if quantize else ""


def _window(window: Any) -> tuple[int | None, int | None]:
    advice = "Pass (left, right): counts of keys, with None or -1 for an open side."
    pair = isinstance(window, (tuple, list)) and len(window) == 2
    if not pair or not all(side is None or isinstance(side, int) for side in window):
        raise TypeError(f"window is {window!r}. {advice}")
    if any(side is not None and side < -1 for side in window):
        raise ValueError(f"window is {window!r}. {advice}")
    left, right = window
    return None if left == -1 else left, None if right == -1 else right


def _sharding(sharding: Any, q: Tensor, k: Tensor) -> tuple[Any, ...]:
    pair = sharding if isinstance(sharding, (tuple, list)) else (sharding, sharding)
    if len(pair) != 2 or not all(isinstance(side, Sharding) for side in pair):
        raise TypeError(
            f"sharding is {sharding!r}. Pass ringlet.Sharding(config, length), "
            "or a pair of them for queries and keys."
        )
    queries, keys = pair
    if queries._mesh.name != keys._mesh.name:
        raise ValueError("sharding has two different configs. Build both sides from one.")
    if (mesh := queries._mesh).size > 1:
        sides = queries._lengths, queries.order, keys._lengths, keys.order
        return mesh.name, mesh.ring.size, mesh.rotate_method, *sides
    if q.shape[1] != queries.length or k.shape[1] != keys.length:
        raise ValueError(
            f"q and k have lengths {q.shape[1]} and {k.shape[1]}, but `sharding` gives its rank "
            f"{queries.length} and {keys.length}. Make the shards with `sharding.split`."
        )
    return _UNSHARDED
