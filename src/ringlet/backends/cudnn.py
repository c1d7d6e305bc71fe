"""cuDNN's fused attention, through PyTorch."""

import functools
import math

import torch
from torch import Tensor

from ..common.memory import aligned
from ..kernels.common.call import Call
from .bias import DENSE_MASKS, BiasBackend
from .contract import (
    Gradients,
    heads_first,
    why_no_nvidia_gpu,
    why_not_deterministic,
    why_not_gpu,
    why_not_head_size,
)
from .probe import probe_with_lse
from .problem import Problem

# cuDNN has no kernel for one key, and a shard can be that short. Such a key is passed twice.
# Two equal keys each get half the weight, and add log 2 to the LSE.
# Where `decodes_wrongly`, one query is passed twice too, so that it gets the kernel for many.
# So it is under a bias, because that is the kernel which the probe has tried.


class Cudnn(BiasBackend):
    name = "cudnn"
    tested_on = "an H100"
    features = DENSE_MASKS | {"causal", "deterministic", "backward"}
    # Under a bias, the backward scores the missing half of a last tile of keys as 0. A very low LSE
    # then puts NaN in dQ (pytorch#196678).
    key_multiple = 128

    def why_unavailable(self) -> str | None:
        if reason := why_no_nvidia_gpu():
            return reason
        return None if torch.backends.cudnn.is_available() else "install a torch built with cuDNN"

    def why_not(self, problem: Problem) -> str | None:
        return (
            why_not_gpu(problem, (torch.float16, torch.bfloat16))
            or why_not_head_size(problem, 256)
            or why_not_deterministic(problem)
            or self.why_not_mask(problem)  # It would misread an fp32 bias (pytorch#191612).
            or _why_not_large_head(problem)
        )

    def why_it_fails(self, problem: Problem) -> str | None:
        if problem.features & DENSE_MASKS:
            return probe_with_lse(self, problem, "a newer torch may run it")
        return None

    def kernel_forward(self, q: Tensor, k: Tensor, v: Tensor, call: Call) -> tuple[Tensor, Tensor]:
        if k.shape[1] == 1:
            out, lse = self.kernel_forward(q, _twice(k), _twice(v), call)
            return out, lse - math.log(2)
        if _repeats_query(q, call):
            out, lse = self.kernel_forward(_twice(q), k, v, call)
            return out[:, :1], lse[:, :, :1]
        q, k, v = heads_first(aligned(q), aligned(k), aligned(v))
        wants_lse = call.wants_lse or call.mask is not None  # It costs a short call 3%.
        out, lse, *_ = torch._scaled_dot_product_cudnn_attention(
            q, k, v, _bias(call), wants_lse, 0.0, call.causal, scale=call.scale
        )
        return out.transpose(1, 2), lse.flatten(2) if wants_lse else out[..., 0]

    def kernel_backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, call: Call
    ) -> Gradients:
        if k.shape[1] == 1:
            k, v, lse = _twice(k), _twice(v), lse + math.log(2)
            dq, dk, dv = self.kernel_backward(dout, q, k, v, out, lse, call)
            return dq, dk.sum(1, keepdim=True), dv.sum(1, keepdim=True)
        if _repeats_query(q, call):
            # With a gradient of 0, the copy adds nothing to dk or dv.
            dout, lse = torch.cat([dout, torch.zeros_like(dout)], 1), lse.repeat(1, 1, 2)
            dq, dk, dv = self.kernel_backward(dout, _twice(q), k, v, _twice(out), lse, call)
            return dq[:, :1], dk, dv
        # PyTorch caches cuDNN's plan by the strides of q, k and v alone, and then reads dout, out
        # and the LSE with the first call's strides. So they all get one fixed layout.
        tensors = heads_first(*(aligned(x.contiguous()) for x in (dout, q, k, v, out)))
        lse = aligned(lse.contiguous().view(-1)).view(*lse.shape, 1)
        no_seed = q.new_empty((), dtype=torch.int64)
        gradients = torch.ops.aten._scaled_dot_product_cudnn_attention_backward.default(
            *tensors, lse, no_seed, no_seed, _bias(call), None, None, q.shape[1], k.shape[1], 0.0,
            call.causal, scale=call.scale,
        )  # fmt: skip
        dq, dk, dv = heads_first(*gradients)
        return dq, dk, dv


@functools.cache
def decodes_wrongly(device: torch.device) -> bool:
    """Whether cuDNN's kernel for one query is silently wrong here (pytorch#193893).

    These are the GPUs and versions on which torch 2.14 refuses it. Older versions of torch run it.
    """
    if torch.cuda.get_device_capability(device)[0] not in (10, 11):
        return False
    version = torch.backends.cudnn.version() or 0
    return 91900 <= version <= 92500 and version != 92401


def _why_not_large_head(problem: Problem) -> str | None:
    """Beyond 128 it depends on the GPU and on cuDNN's version, which torch knows about."""
    if problem.head_size <= 128:
        return None
    x = torch.empty(1, 1, 128, problem.head_size, dtype=problem.dtype, device=problem.device)
    x.requires_grad_("backward" in problem.features)
    with torch.enable_grad(), torch.cuda.device(x.get_device()):  # It asks the current GPU.
        call = torch.backends.cuda.SDPAParams(x, x, x, None, 0.0, False, False)
        if torch.backends.cuda.can_use_cudnn_attention(call):
            return None
    return f"it takes head sizes up to 128 with this GPU and cuDNN, not {problem.head_size}"


def _repeats_query(q: Tensor, call: Call) -> bool:
    return q.shape[1] == 1 and (call.mask is not None or decodes_wrongly(q.device))


def _bias(call: Call) -> Tensor | None:
    """torch broadcasts it."""
    return None if call.mask is None else aligned(call.mask)


def _twice(x: Tensor) -> Tensor:
    return torch.cat([x, x], 1)
