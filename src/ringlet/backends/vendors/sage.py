"""SageAttention 1 and 2: approximate, and forward only."""

import inspect
from dataclasses import replace

import torch
from torch import Tensor

from ...kernels.common.call import Call
from ...masks.band import Block
from ..contract import why_not_value_size
from ..problem import Problem
from .sources import Package
from .vendor import Vendor, on_inputs_device

_LARGEST_VALUE = 256  # It sums 64 values at a time in fp16.
_KEYS_IN_STEP = 64


class Sage(Vendor):
    name = "sage"
    features = frozenset({"causal", "deterministic"})
    tested_on = "an H100: version 1.0.6"
    source = Package(
        ("sageattention",),
        "run `pip install sageattention==1.0.6`, or for version 2, build the main branch of "
        "github.com/thu-ml/SageAttention, because its tag v2.2.0 is faulty on Hopper",
    )

    @property
    def _has_lse(self) -> bool:
        """Version 1 swallows `return_lse`, like any keyword that it doesn't know."""
        return "return_lse" in inspect.signature(self.module.sageattn).parameters

    def why_not(self, problem: Problem) -> str | None:
        if problem.head_size > 128:
            return f"it takes head sizes up to 128, not {problem.head_size}"
        return super().why_not(problem) or why_not_value_size(problem)

    def why_it_fails(self, problem: Problem) -> str | None:
        if reason := self.why_not_loaded():
            return reason
        if problem.needs_lse and not self._has_lse:
            return (
                "SageAttention 1 gives no LSE, which a ring, sinks and return_lse need; use "
                "Ulysses or rotate_method='allgather', or upgrade to version 2"
            )
        return super().why_it_fails(problem)

    def error_bound(self, problem: Problem) -> float:
        return 0.06

    def accepts(self, block: Block) -> bool:
        # Cutting the keys would need an LSE to merge by. So `forward` completes the triangle.
        return super().accepts(block) or not self._has_lse

    @on_inputs_device
    def forward(self, q: Tensor, k: Tensor, v: Tensor, call: Call) -> tuple[Tensor, Tensor]:
        size, extra = q.shape[3], call.hi or 0
        if call.hi is not None and (in_triangle := k.shape[1] - extra) < q.shape[1]:
            upper = self.forward(q[:, :in_triangle], k, v, call)
            lower = self.forward(q[:, in_triangle:], k, v, replace(call, hi=None))
            return torch.cat([upper[0], lower[0]], 1), torch.cat([upper[1], lower[1]], 2)
        width = next(width for width in (64, 96, 128) if width >= size)
        if extra or width > size:
            q = torch.nn.functional.pad(q, (0, width - size, 0, 0, extra, 0))
            k, v = (torch.nn.functional.pad(x, (0, width - size)) for x in (k, v))
        factor = (v.abs().amax().float().nan_to_num(1, 1) / _LARGEST_VALUE).clamp(min=1e-30)
        factor = factor.log2().ceil().exp2().clamp(min=1 if v.dtype == torch.float16 else 0)
        run = self._second_version if self._has_lse else self._first_version
        out, lse = run(q.contiguous(), k, (v / factor).contiguous(), call)
        return out[:, extra:, :, :size] * factor, lse[:, :, extra:]

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, call: Call, **options: bool) -> Tensor:
        return self.module.sageattn(
            q,
            k,
            v,
            tensor_layout="NHD",
            is_causal=call.hi is not None,
            sm_scale=call.scale,
            **options,
        )

    def _first_version(self, q: Tensor, k: Tensor, v: Tensor, call: Call) -> tuple[Tensor, Tensor]:
        k = (k - k.mean(1, keepdim=True)).contiguous()  # It would do that to the caller's.
        out = self._attend(q, k, v, call, smooth_k=False)
        # Without a causal mask it counts the zeros that fill its last step as keys. Centred keys
        # have weights of 1 or more on average, so that takes at most their share of the weight.
        if call.hi is None and -k.shape[1] % _KEYS_IN_STEP > k.shape[1] / 200:
            out = out / self._attend(q, k, torch.ones_like(v), call, smooth_k=False)
        # Each query meets all its keys in one call, so any finite LSE will do.
        return out, q.new_zeros(len(q), q.shape[2], q.shape[1], dtype=torch.float32)

    def _second_version(self, q: Tensor, k: Tensor, v: Tensor, call: Call) -> tuple[Tensor, Tensor]:
        if q.is_cuda and torch.cuda.current_stream(q.device) != torch.cuda.default_stream(q.device):
            raise RuntimeError(
                f"backend={self.name!r} launches on the default stream whichever is current, so "
                "its result would be wrong on this one, or in a CUDA graph. Use quantize=True."
            )
        # It removes the keys' centre too, but restores the LSE in 16 bits, which a ring would feel.
        centre = k.mean(1, keepdim=True)
        out, lse = self._attend(q, (k - centre).contiguous(), v, call, return_lse=True)
        by_head = centre[:, 0].float().repeat_interleave(q.shape[2] // k.shape[2], 1)
        return out, lse + (q * by_head[:, None]).sum(3).transpose(1, 2) * call.scale
