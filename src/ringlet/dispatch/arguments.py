"""From the arguments of a public call to `Options` and `Inputs`. `torch.compile` traces this.

In eager mode, `parse_options` runs only for a signature that is new. So all that it reads of its
arguments and of torch's state has to be in `signature_of` too.
"""

import math
import os
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..common.memory import swap_layout
from ..execution.inputs import Inputs, Options
from ..masks.block_sparse import BlockSparseMask
from ..masks.mask_mod import Scores
from ..parallel.sharding import Sharding
from ..quantization import FP8
from . import flex_mask
from .default_backend import backend_of_block, default_backend, defaults, histories

_DIMENSIONS = {"bshd": 4, "bhsd": 4, "sbhd": 4, "thd": 3}
# `os.environ.get` raises and catches twice for an unset variable, which is a twentieth of a call.
_RAW_ENVIRONMENT = os.environ._data  # type: ignore[attr-defined]
_RAW_VARIABLE = os.environ.encodekey("RINGLET_BACKEND")
_UNSHARDED = ("", 1, "ring", (), "contiguous", (), "contiguous")


class Settings(NamedTuple):
    """The arguments that aren't tensors, as the user gave them."""

    layout: str = "bshd"
    scale: float | None = None
    causal: bool = False
    window: Any = None
    softcap: float | None = None
    dropout_p: float = 0.0
    quantize: bool | str = False
    deterministic: bool = False
    return_lse: bool = False
    backend: str = "auto"
    has_max_seqlen: bool = False
    block_size: tuple[int, ...] = ()
    sparsity: float = 0.0
    exact_tokens: Any = None
    top_left: bool = False  # `causal` is aligned as torch's `is_causal` is
    memory_order: str = ""  # of the output. By default it follows q's.


def signature_of(given: Inputs, settings: tuple[Any, ...], sharding: Any) -> tuple[Any, ...]:
    """The key of a call's prepared call. It has no shapes. Every eager call waits for this."""
    (
        q,
        k,
        v,
        mask,
        sinks,
        key_mask,
        cu_q,
        cu_k,
        q_descale,
        k_descale,
        v_descale,
        seed,
        keep,
        _,
        _,
    ) = given
    others = None
    has_no_mask = mask is keep is key_mask is cu_q is cu_k is None
    if not (has_no_mask and sinks is q_descale is k_descale is v_descale is seed is None):
        others = cu_q is cu_k, *[None if x is None else _kind(x) for x in given[3:]]
    needs_gradient = (
        q.requires_grad or k.requires_grad or v.requires_grad
    ) and torch.is_grad_enabled()
    return (
        settings,
        type(q), q.dtype, q.device, q.ndim,
        type(k), k.dtype, k.device, k.ndim,
        type(v), v.dtype, v.device, v.ndim,
        others,
        None if sharding is None else _sharding(sharding),
        settings[0] == "bhsd" and not settings[-1] and _is_transposed(q),
        needs_gradient and 1 + _is_on_default_stream(q),
        torch._C._get_deterministic_algorithms(),
        backend_of_block() if histories else defaults.backend,
        _RAW_ENVIRONMENT.get(_RAW_VARIABLE),
    )  # fmt: skip


def _kind(x: Tensor) -> tuple[Any, ...]:
    return type(x), x.dtype, x.device, x.ndim, x.requires_grad and torch.is_grad_enabled()


def _is_transposed(q: Tensor) -> bool:
    """Of "bhsd". Models often pass a transposed view, and transpose the output back."""
    strides = q.stride()
    return strides[2] > strides[1]


def _is_on_default_stream(q: Tensor) -> bool:
    """CUDA graphs are warmed up and captured on other streams, so this call is in neither."""
    return q.is_cuda and torch._C._cuda_getCurrentRawStream(q.get_device()) == 0


def parse_options(given: Inputs, settings: Settings, sharding: Any, is_eager: bool) -> Options:
    """Check all but dtypes, devices and shapes, which `checks.py` does."""
    layout, scale, causal, window, softcap, dropout_p, quantize = settings[:7]
    q, cu_seqlens_q, cu_seqlens_k = given.q, given.cu_seqlens_q, given.cu_seqlens_k
    _check_qkv(q, given.k, given.v, layout)
    _check_others(given[3:])
    if layout == "thd" and cu_seqlens_q is None:
        raise ValueError("layout='thd' needs cu_seqlens_q: the sequences' running totals.")
    if layout != "thd" and (settings.has_max_seqlen or not cu_seqlens_q is cu_seqlens_k is None):
        raise ValueError(
            f"cu_seqlens and max_seqlen describe packed input, but layout is {layout!r}. "
            "Pass layout='thd' and tensors of [tokens, heads, size]."
        )
    if scale is not None:  # `as_inputs` moves its sign to q.
        scale = abs(_number("scale", scale, -math.inf, math.inf, "finite")) or 1.0
    if softcap is not None:  # As in FlashAttention, 0 means no cap.
        softcap = _number("softcap", softcap, 0, math.inf, "positive and finite, or None") or None
    if not isinstance(settings.backend, str):
        raise TypeError(f"backend is {settings.backend!r}. Pass a name, such as 'auto'.")

    def needs_gradient(*tensors: Tensor | None) -> bool:
        return torch.is_grad_enabled() and any([x is not None and x.requires_grad for x in tensors])

    descales = (given.q_descale, given.k_descale, given.v_descale) if q.dtype == FP8 else ()
    requires_grad = needs_gradient(q, given.k, given.v, given.mask, given.sinks, *descales)
    shards = _UNSHARDED if sharding is None else _sharding(sharding)
    only_output = not (settings.return_lse or shards[0]) and given.sinks is None
    left, right = (None, None) if window is None else _window(window)
    is_by_token = layout == "thd" or (layout == "bhsd" and _is_transposed(q))
    return Options(
        scale,
        causal,
        settings.top_left,
        left,
        right,
        settings.block_size,
        sparsity_share(settings.sparsity),
        () if settings.exact_tokens is None else _exact_tokens(settings.exact_tokens),
        softcap,
        _number("dropout_p", dropout_p, 0, 1, "from 0 to 1"),
        quantize_mode(quantize) if quantize else "",
        settings.deterministic or torch.are_deterministic_algorithms_enabled(),
        cu_seqlens_k is None or cu_seqlens_q is cu_seqlens_k,
        settings.memory_order or ("bshd" if is_by_token else layout),
        settings.return_lse,
        requires_grad,
        needs_gradient(given.mask),
        is_eager and only_output and needs_gradient(*given[:3]) and _is_on_default_stream(q),
        default_backend() if settings.backend == "auto" else settings.backend,
        *shards,
    )


def needs_only_transposing(given: Inputs, settings: Settings) -> bool:
    """Whether it is q, k and v alone, in "bhsd", and `as_inputs` would change none of them."""
    is_positive = settings.scale is None or settings.scale > 0
    is_alone = all([x is None for x in given[3:]]) and not settings.dropout_p
    return settings.layout == "bhsd" and is_positive and is_alone


def as_inputs(given: Inputs, settings: Settings) -> Inputs:
    """Views in the one layout, and a seed. If there is nothing to do, that is `given` itself."""
    layout, scale, mask = settings.layout, settings.scale, given.mask
    is_positive = scale is None or scale > 0
    is_ready = layout == "bshd" and is_positive and mask is given.keep is given.seed is None
    if is_ready and not settings.dropout_p:
        return given
    q, k, v, _, sinks, key_mask, cu_q, cu_k, q_descale, k_descale, v_descale, seed = given[:12]
    keep = given.keep
    if layout == "thd":
        q, k, v, cu_k = q[None], k[None], v[None], cu_q if cu_k is None else cu_k
        key_mask = key_mask[None] if key_mask is not None and key_mask.dim() == 1 else key_mask
    else:
        q, k, v = swap_layout(q, layout), swap_layout(k, layout), swap_layout(v, layout)
    if mask is not None and mask.dim() < 4:
        mask = mask[(None,) * (4 - mask.dim())]
    if keep is not None and keep.dim() < 4:
        keep = keep[(None,) * (4 - keep.dim())]
    if not is_positive:  # Kernels scale a row's maximum, which must stay its maximum.
        sign = -1 if scale else 0
        if q.dtype == FP8:
            q_descale = sign * (
                q.new_ones((), dtype=torch.float32) if q_descale is None else q_descale
            )
        else:
            q = q * sign
    if not settings.dropout_p:
        seed = None
    elif seed is None:
        # Drawn outside the shells, where graphs, checkpointing and the compiler know it is random.
        seed = torch.randint(2**62, (1,), dtype=torch.int64, device=q.device)
    descales = q_descale, k_descale, v_descale
    return Inputs(q, k, v, mask, sinks, key_mask, cu_q, cu_k, *descales, seed, keep, *given[13:])


def split_mask(
    given: Inputs, layout: str, sharding: Any, is_traced: bool
) -> tuple[Inputs, tuple[int, ...]]:
    """Move a block mask from `mask` to its own fields. The second result is its block size."""
    mask: Any = given.mask
    partial = None
    if flex_mask.is_flex_mask(mask):
        scores = _scores(given, layout, sharding)
        mask, partial = flex_mask.convert(mask, scores, given.q.device, is_traced)
    if not isinstance(mask, BlockSparseMask):
        return given, ()
    return Inputs(*given[:3], None, *given[4:12], mask.keep, *(partial or ())), mask.sizes


def _scores(given: Inputs, layout: str, sharding: Any) -> Scores:
    """The unsharded [batch, heads, queries, keys], of arguments that haven't been checked yet."""
    _check_qkv(given.q, given.k, given.v, layout)
    tokens = layout.index("t" if layout == "thd" else "s")
    lengths = given.q.shape[tokens], given.k.shape[tokens]
    if sharding is not None:
        shards = _sharding(sharding)
        lengths = sum(shards[3]), sum(shards[5])
    batch = 1 if layout == "thd" else given.q.shape[layout.index("b")]
    return batch, given.q.shape[layout.index("h")], *lengths


def autocast(given: Inputs) -> Inputs:
    return Inputs(_autocast(given.q), _autocast(given.k), _autocast(given.v), *given[3:])


def _check_qkv(q: Any, k: Any, v: Any, layout: str) -> None:
    if (dimensions := _DIMENSIONS.get(layout)) is None:
        raise ValueError(f"layout is {layout!r}. Use 'bshd', 'bhsd', 'sbhd' or 'thd'.")
    for name, x in (("q", q), ("k", k), ("v", v)):
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} is a {type(x).__name__}. Pass a tensor.")
        _check_is_dense(name, x)
        if x.ndim != dimensions:
            raise ValueError(
                f"{name} has shape {list(x.shape)}, but layout={layout!r} has "
                f"{dimensions} dimensions. Reshape it, or choose another layout."
            )


def _check_others(others: tuple[Any, ...]) -> None:
    for name, x in zip(Inputs._fields[3:], others, strict=True):
        if x is not None and not isinstance(x, Tensor):
            other = ", a ringlet.BlockSparseMask or a BlockMask" if name == "mask" else ""
            raise TypeError(f"{name} is a {type(x).__name__}. Pass a tensor{other}.")
        if x is not None:
            _check_is_dense(name, x)


def _check_is_dense(name: str, x: Tensor) -> None:
    """Some tensors only stand for values, and their memory holds something else."""
    if is_causal_bias(x):
        raise TypeError(
            f"{name} is a CausalBias, which holds no values. Pass causal=True for "
            "causal_lower_right, or give it to ringlet.scaled_dot_product_attention."
        )
    if x.is_nested:
        raise TypeError(
            f"{name} is a nested tensor. Pass its values() with layout='thd', and its offsets() "
            "as cu_seqlens_q or cu_seqlens_k."
        )
    if x.layout != torch.strided:
        raise TypeError(f"{name} has layout {x.layout}. Pass {name}.to_dense().")


def is_causal_bias(x: Any) -> bool:
    """Without importing that class, which takes seconds."""
    if type(x) is Tensor:
        return False
    module = sys.modules.get("torch.nn.attention.bias")
    return module is not None and isinstance(x, module.CausalBias)


def _autocast(x: Tensor) -> Tensor:
    if not isinstance(x, Tensor) or x.is_meta:  # The first is refused later.
        return x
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


def sparsity_share(sparsity: Any) -> float:
    """As `Options` has it."""
    if type(sparsity) is bool or not isinstance(sparsity, (int, float)):
        raise TypeError(f"sparsity is {sparsity!r}. Pass the share of blocks to skip, such as 0.8.")
    if not 0 <= sparsity < 1:
        raise ValueError(f"sparsity is {sparsity}. Pass at least 0 and under 1, such as 0.8.")
    return float(sparsity)


def _exact_tokens(span: Any) -> tuple[int, ...]:
    advice = "Pass (start, stop): positions in the whole sequence, with 0 <= start <= stop."
    pair = isinstance(span, (tuple, list)) and len(span) == 2
    if not pair or not all([isinstance(end, (int, torch.SymInt)) for end in span]):
        raise TypeError(f"exact_tokens is {span!r}. {advice}")
    if not 0 <= span[0] <= span[1]:
        raise ValueError(f"exact_tokens is {span!r}. {advice}")
    return tuple(span)


def _window(window: Any) -> tuple[int | None, int | None]:
    advice = "Pass (left, right): counts of keys, with None or -1 for an open side."
    pair = isinstance(window, (tuple, list)) and len(window) == 2
    if not pair or not all(side is None or isinstance(side, int) for side in window):
        raise TypeError(f"window is {window!r}. {advice}")
    if any(side is not None and side < -1 for side in window):
        raise ValueError(f"window is {window!r}. {advice}")
    left, right = window
    return None if left == -1 else left, None if right == -1 else right


def _sharding(sharding: Any) -> tuple[Any, ...]:
    pair = sharding if isinstance(sharding, (tuple, list)) else (sharding, sharding)
    if len(pair) != 2 or not all(isinstance(side, Sharding) for side in pair):
        raise TypeError(
            f"sharding is {sharding!r}. Pass ringlet.Sharding(config, length), "
            "or a pair of them for queries and keys."
        )
    queries, keys = pair
    if queries._mesh.name != keys._mesh.name:
        raise ValueError("sharding has two different configs. Build both sides from one.")
    mesh, sides = queries._mesh, (queries._lengths, queries.order, keys._lengths, keys.order)
    return mesh.name, mesh.ring.size, mesh.rotate_method if mesh.name else "ring", *sides
