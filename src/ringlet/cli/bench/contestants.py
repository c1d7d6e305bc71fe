"""Who is measured: Ringlet through its public call, and each peer through its own."""

import contextlib
import functools
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...errors import UnsupportedError
from ...functional import attention


class Contestant(NamedTuple):
    name: str
    attend: Callable[..., Tensor]  # takes q, k, v and options as `ringlet.attention` does
    ours: bool = False
    exact: bool = True
    fp8: bool = False  # its input is converted beforehand, with one descale for each head
    heads_first: bool = (
        False  # unless they are packed, its tensors are [batch, heads, tokens, size]
    )
    setting: Callable[[], Any] = contextlib.nullcontext  # entered outside the timed calls


def ringlet_on(backend: str, label: str, **options: Any) -> Contestant:
    attend = functools.partial(attention, backend=backend, **options)
    return Contestant(f"ringlet {label}", attend, ours=True)


def in_fp8(contestant: Contestant, exact: bool) -> Contestant:
    return contestant._replace(name=f"{contestant.name}, FP8", fp8=True, exact=exact)


def installed_peers(device: torch.device) -> list[Contestant]:
    peers = [Contestant("torch", functools.partial(_torch, None), heads_first=True)]
    if device.type != "cuda":
        return peers
    for name, kernel, packed in [
        ("cuDNN", SDPBackend.CUDNN_ATTENTION, _packed_cudnn),
        ("FA2 (torch)", SDPBackend.FLASH_ATTENTION, _packed_flash),
    ]:
        attend, setting = functools.partial(_torch, packed), functools.partial(sdpa_kernel, kernel)
        peers.append(Contestant(name, attend, heads_first=True, setting=setting))
    packages: list[tuple[str, str, Callable[..., Tensor]]] = [
        ("FA2", "flash_attn", _flash),
        ("FA3", "flash_attn_interface", _flash),
        ("FA3 (fa3-fwd)", "fa3_fwd_interface", _flash),
        ("FA4", "flash_attn.cute", _flash),
        ("Sage", "sageattention", _sage),
    ]
    for name, module, adapter in packages:
        with contextlib.suppress(ImportError):
            package = importlib.import_module(module)
            if hasattr(package, "flash_attn_func") or adapter is _sage:  # FA4 has no FA2 in it.
                peers.append(
                    Contestant(name, functools.partial(adapter, package), exact=name != "Sage")
                )
    return peers


def _refuse(options: dict[str, Any]) -> None:
    if options:
        raise UnsupportedError(f"it takes no {' or '.join(options)}")


def _torch(
    packed: Callable[..., Tensor] | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    key_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    **others: Any,
) -> Tensor:
    if packed and others.pop("layout", None):
        cuts, longest = others.pop("cu_seqlens_q"), others.pop("max_seqlen_q")
        _refuse(others)
        return packed((q, k, v), (cuts, cuts, longest, longest), dropout_p, causal)
    _refuse(others)
    if causal and q.shape[2] != k.shape[2]:
        raise UnsupportedError("its causal mask is aligned top-left")
    mask = None if key_mask is None else key_mask[:, None, None]
    return torch.nn.functional.scaled_dot_product_attention(
        q, k, v, mask, dropout_p, causal, enable_gqa=q.shape[1] != k.shape[1]
    )


def _packed_cudnn(qkv: Any, lengths: Any, dropout_p: float, causal: bool) -> Tensor:
    return torch.ops.aten._cudnn_attention_forward(*qkv, None, *lengths, True, dropout_p, causal)[0]


def _packed_flash(qkv: Any, lengths: Any, dropout_p: float, causal: bool) -> Tensor:
    return torch.ops.aten._flash_attention_forward(*qkv, *lengths, dropout_p, causal, False)[0]


def _flash(
    package: Any, *qkv: Tensor, window: Any = None, layout: Any = None, **options: Any
) -> Tensor:
    if window:
        options["window_size"] = window
    if layout:
        options |= {
            "cu_seqlens_k": options["cu_seqlens_q"],
            "max_seqlen_k": options["max_seqlen_q"],
        }
    result = (package.flash_attn_varlen_func if layout else package.flash_attn_func)(
        *qkv, **options
    )
    return result[0] if isinstance(result, tuple) else result


def _sage(
    package: Any, q: Tensor, k: Tensor, v: Tensor, causal: bool = False, **others: Any
) -> Tensor:
    _refuse(others)
    return package.sageattn(q, k, v, tensor_layout="NHD", is_causal=causal)
