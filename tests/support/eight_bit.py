"""Calls with FP8 input or with `quantize`, and the bounds that docs/precision.md states."""

from dataclasses import dataclass, replace

import torch

from tests.support import oracle
from tests.support.cases import Case, combine, noise

FP8 = torch.float8_e4m3fn


def _spread(case):
    """The logits' standard deviation. Rounding q and k moves them in proportion to it."""
    return abs(case.options.get("scale", case.size**-0.5)) * case.size**0.5


@dataclass
class Fp8Case(Case):
    """Ringlet gets FP8 and descales. The oracle gets their products."""

    dtype: torch.dtype = torch.bfloat16  # of the output
    backward: bool = False
    descales: str = "by head"  # or "scalar", "signed" or "none"

    def _descale(self, name):
        cuts = self.options.get("cu_seqlens_q")
        shape = (self.batch if cuts is None else len(cuts) - 1, self.kv_heads)
        chosen = noise(*shape, seed=ord(name)).mul(0.3).exp() / 8
        if self.descales == "signed":
            chosen *= noise(*shape, seed=ord(name) + 7).round().sign()
        return {"scalar": torch.tensor(0.11), "none": None}.get(self.descales, chosen)

    def arguments(self):
        given, dout, dlse = super().tensors(torch.float32)
        for name in "qkv":
            descale = self._descale(name)
            given[name] = (given[name] * (1 if descale is None else 8)).to(FP8)
            given[f"{name}_descale"] = None if descale is None else descale.to(self.device)
        return given, dout, dlse

    def tensors(self, dtype):
        given, dout, dlse = self.arguments()
        for name in "qkv":
            x, descale = given[name].double(), given.pop(f"{name}_descale")
            if descale is not None and descale.dim() == 2:
                descale = descale.repeat_interleave(x.shape[2] // self.kv_heads, 1)[:, None]
                if "cu_seqlens_q" in given:
                    cuts = given.get(
                        "cu_seqlens_q" if name == "q" else "cu_seqlens_k", given["cu_seqlens_q"]
                    )
                    lengths = torch.cat([cuts.diff(), x.shape[1] - cuts[-1:]])
                    descale = torch.cat([descale, descale[:1]]).repeat_interleave(lengths, 0)
                    descale = descale.transpose(0, 1)
                descale = descale[..., None]
            given[name] = (x if descale is None else x * descale).to(dtype)
        return given, dout, dlse

    def check(self, views=None):
        """The accuracy rule of bf16, on the real values."""
        [view, *_], exact = views or [self.run()], self.expected()
        oracle.assert_accurate(
            view["out"], exact["out"].cpu(), self.expected(torch.bfloat16)["out"].cpu()
        )
        torch.testing.assert_close(
            view["lse"], exact["lse"].cpu(), rtol=0, atol=0.03 * _spread(self), check_dtype=False
        )
        return view


@dataclass
class QuantizedCase(Case):
    """Its keys lie far from 0, so that a wrong offset shows in the LSE and under a ring."""

    def tensors(self, dtype):
        given, dout, dlse = super().tensors(self.dtype)
        if "softcap" not in given:
            given["k"].detach().add_(2 * noise(self.size, seed=9).to(given["k"]))
        for name, x in given.items():
            if torch.is_tensor(x) and x.is_floating_point():
                given[name] = x.detach().to(dtype).requires_grad_(x.requires_grad)
        return given, dout.to(dtype), dlse.to(dtype)

    def arguments(self):
        given, dout, dlse = self.tensors(self.dtype)
        return given | {"quantize": "always"}, dout, dlse

    def check(self, views=None):
        actual, exact = combine(views or [self.run()]), self.expected()
        lse, exact_lse = actual.pop("lse"), exact["lse"].cpu()
        torch.testing.assert_close(
            lse, exact_lse, rtol=0, atol=0.1 * _spread(self), check_dtype=False
        )
        for name, x in actual.items():
            error = oracle.relative_error(x, exact[name].cpu())
            assert error <= (0.03 if name == "out" else 0.08) * _spread(self), (
                f"{name} is off by {error:.3g}"
            )
        return actual | {"lse": lse}


def converted(case, kind, **changes):
    return replace(kind(**vars(case)), **changes)
