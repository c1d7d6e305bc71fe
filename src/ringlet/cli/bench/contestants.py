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
    heads_first: bool = False  # it takes and returns [batch, heads, tokens, size]
    setting: Callable[[], Any] = contextlib.nullcontext  # entered outside the timed calls


def ringlet_on(backend: str, label: str) -> Contestant:
    return Contestant(f"ringlet {label}", functools.partial(attention, backend=backend), ours=True)


def installed_peers(device: torch.device) -> list[Contestant]:
    if device.type != "cuda":
        return [Contestant("torch", _torch, heads_first=True)]
    kernels = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FA2 (torch)": SDPBackend.FLASH_ATTENTION}
    peers = [
        Contestant(name, _torch, heads_first=True, setting=functools.partial(sdpa_kernel, kernel))
        for name, kernel in kernels.items()
    ]
    packages: list[tuple[str, str, str, Callable[..., Tensor]]] = [
        ("FA2", "flash_attn", "flash_attn_func", _flash),
        ("FA3", "flash_attn_interface", "flash_attn_func", _flash),
        ("FA3 (fa3-fwd)", "fa3_fwd_interface", "flash_attn_func", _flash),
        ("FA4", "flash_attn.cute", "flash_attn_func", _flash),
        ("Sage", "sageattention", "sageattn", _sage),
    ]
    for name, module, function, adapter in packages:
        with contextlib.suppress(ImportError, AttributeError):
            kernel = getattr(importlib.import_module(module), function)
            peers.append(Contestant(name, functools.partial(adapter, kernel), exact=name != "Sage"))
    return peers


def _refuse(options: dict[str, Any]) -> None:
    if options:
        raise UnsupportedError(f"it takes no {' or '.join(options)}")


def _torch(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    key_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    **others: Any,
) -> Tensor:
    _refuse(others)
    mask = None if key_mask is None else key_mask[:, None, None]
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, dropout_p, causal)


def _flash(kernel: Any, *qkv: Tensor, window: Any = None, **options: Any) -> Tensor:
    result = kernel(*qkv, **options, **({"window_size": window} if window else {}))
    return result[0] if isinstance(result, tuple) else result


def _sage(
    kernel: Any, q: Tensor, k: Tensor, v: Tensor, causal: bool = False, **others: Any
) -> Tensor:
    _refuse(others)
    return kernel(q, k, v, tensor_layout="NHD", is_causal=causal)
