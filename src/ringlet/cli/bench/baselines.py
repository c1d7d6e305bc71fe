"""Who is measured: Ringlet through its public call, and each baseline through its own."""

import contextlib
import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...common.errors import UnsupportedError
from ...dispatch.calls import attention
from ...masks.block_sparse import BlockSparseMask

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


class Implementation(NamedTuple):
    name: str
    # From an example of q and k, and options as `ringlet.attention` takes them, to the call that is
    # timed. So no adapter's own time counts against a baseline.
    bind: Callable[..., Attend]
    ours: bool = False
    exact: bool = True
    fp8: bool = False  # its input is converted beforehand, with one descale for each head
    heads_first: bool = False  # unless packed, its tensors are [batch, heads, tokens, size]
    setting: Callable[[], Any] = contextlib.nullcontext  # entered outside the timed calls


def ringlet_on(backend: str, label: str, **own: Any) -> Implementation:
    def bind(q: Tensor, k: Tensor, **options: Any) -> Attend:
        return functools.partial(attention, backend=backend, **own, **options)

    return Implementation(f"ringlet {label}", bind, ours=True)


def in_fp8(implementation: Implementation, exact: bool) -> Implementation:
    return implementation._replace(name=f"{implementation.name}, FP8", fp8=True, exact=exact)


def installed_peers(device: torch.device) -> list[Implementation]:
    peers = [Implementation("torch", functools.partial(_torch, None), heads_first=True)]
    if device.type != "cuda":
        return peers
    for name, kernel, packed in [
        ("cuDNN", SDPBackend.CUDNN_ATTENTION, _packed_cudnn),
        ("FA2 (torch)", SDPBackend.FLASH_ATTENTION, _packed_flash),
    ]:
        bind, setting = functools.partial(_torch, packed), functools.partial(sdpa_kernel, kernel)
        peers.append(Implementation(name, bind, heads_first=True, setting=setting))
    peers.append(Implementation("FlexAttention", _flex, heads_first=True))
    packages: list[tuple[str, str, Callable[..., Attend]]] = [
        ("FA2", "flash_attn", _flash),
        ("FA3", "flash_attn_interface", _flash),
        ("FA3 (fa3-fwd)", "fa3_fwd_interface", _flash),
        ("FA4", "flash_attn.cute", _flash4),
        ("Sage", "sageattention", _sage),
    ]
    for name, module, adapter in packages:
        with contextlib.suppress(ImportError):
            package = importlib.import_module(module)
            if hasattr(package, "flash_attn_func") or adapter is _sage:  # FA4 has no FA2 in it.
                peers.append(
                    Implementation(name, functools.partial(adapter, package), exact=name != "Sage")
                )
    return peers


def _refuse(options: dict[str, Any]) -> None:
    if options:
        raise UnsupportedError(f"it takes no {' or '.join(options)}")


def _torch(
    packed: Callable[..., Tensor] | None,
    q: Tensor,
    k: Tensor,
    causal: bool = False,
    key_mask: Tensor | None = None,
    mask: Any = None,
    dropout_p: float = 0.0,
    **others: Any,
) -> Attend:
    if isinstance(mask, BlockSparseMask):
        raise UnsupportedError("it takes no block mask")
    if packed and others.pop("layout", None):
        cuts, longest = others.pop("cu_seqlens_q"), others.pop("max_seqlen_q")
        _refuse(others)
        return lambda *qkv: packed(qkv, (cuts, cuts, longest, longest), dropout_p, causal)
    _refuse(others)
    if causal and q.shape[2] != k.shape[2]:
        raise UnsupportedError("its causal mask is aligned top-left")
    return functools.partial(
        torch.nn.functional.scaled_dot_product_attention,
        attn_mask=mask if key_mask is None else key_mask[:, None, None],
        dropout_p=dropout_p,
        is_causal=causal,
        enable_gqa=q.shape[1] != k.shape[1],
    )


def _flex(q: Tensor, k: Tensor, mask: Any = None, **others: Any) -> Attend:
    """At its best: every block is listed as full, and the lists are made beforehand."""
    from torch.nn.attention.flex_attention import BlockMask, flex_attention

    _refuse(others)
    if not isinstance(mask, BlockSparseMask):
        raise UnsupportedError("it is timed on block masks only")
    blocks = BlockMask.from_kv_blocks(*_block_lists(mask.keep), mask.block_size)
    return functools.partial(torch.compile(flex_attention, dynamic=False), block_mask=blocks)


def _block_lists(keep: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each row's count and indices of partial blocks, of which there are none, and of full ones."""
    keep = keep.contiguous()
    counts, indices = keep.sum(3).int(), (~keep).byte().argsort(dim=3, stable=True).int()
    return 0 * counts, 0 * indices, counts, indices


def _packed_cudnn(qkv: Any, lengths: Any, dropout_p: float, causal: bool) -> Tensor:
    return torch.ops.aten._cudnn_attention_forward(*qkv, None, *lengths, True, dropout_p, causal)[0]


def _packed_flash(qkv: Any, lengths: Any, dropout_p: float, causal: bool) -> Tensor:
    return torch.ops.aten._flash_attention_forward(*qkv, *lengths, dropout_p, causal, False)[0]


def _flash(
    package: Any, q: Tensor, k: Tensor, window: Any = None, layout: Any = None, **options: Any
) -> Attend:
    _refuse({name: None for name in options if name == "mask"})
    if window:
        options["window_size"] = window
    if layout:
        options["cu_seqlens_k"] = options["cu_seqlens_q"]
        options["max_seqlen_k"] = options["max_seqlen_q"]
    function = package.flash_attn_varlen_func if layout else package.flash_attn_func

    def attend(*qkv: Tensor) -> Tensor:
        result = function(*qkv, **options)
        return result[0] if isinstance(result, tuple) else result

    return attend


def _flash4(package: Any, q: Tensor, k: Tensor, **options: Any) -> Attend:
    """A block mask is listed as for FlexAttention, and transposed for the backward."""
    if not isinstance(options.get("mask"), BlockSparseMask):
        return _flash(package, q, k, **options)
    mask = options.pop("mask")
    _refuse(options)  # A full block isn't masked, even on the diagonal.
    # Without the second argument, its backward would silently be dense.
    sides = {"block_sparse_tensors": mask.keep, "block_sparse_tensors_bwd": mask.keep.mT}
    if not sides.keys() <= inspect.signature(package.flash_attn_func).parameters.keys():
        raise UnsupportedError("this version takes no block mask; flash-attn-4 4.0.0b36 does")
    lists = package.block_sparsity.BlockSparseTensorsTorch
    given = {name: lists(*_block_lists(x), block_size=mask.sizes) for name, x in sides.items()}
    return _flash(package, q, k, **given)


def _sage(package: Any, q: Tensor, k: Tensor, causal: bool = False, **others: Any) -> Attend:
    _refuse(others)
    return functools.partial(package.sageattn, tensor_layout="NHD", is_causal=causal)
