"""Running the cases through the public call, and judging their results."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..backends import registry
from ..common.errors import UnsupportedError
from ..common.memory import swap_layout
from ..dispatch.calls import attention, describe
from ..parallel.config import ContextParallelConfig
from ..parallel.sharding import Sharding
from ..quantization import FP8
from . import dense
from .cases import HEADS, Case, all_cases, noise


@dataclass
class Report:
    """Each case by name, with " backward" after it for its gradients."""

    backend: str
    right: list[str] = field(default_factory=list)
    refused: dict[str, str] = field(default_factory=dict)
    wrong: dict[str, str] = field(default_factory=dict)

    @property
    def passed(self) -> bool:
        return bool(self.right) and not self.wrong

    def __str__(self) -> str:
        counts = f"{len(self.right)} right, {len(self.refused)} refused, {len(self.wrong)} wrong"
        lines = [f"refused {name}: {reason}" for name, reason in self.refused.items()]
        lines += [f"WRONG {name}: {fault}" for name, fault in self.wrong.items()]
        return "\n".join([*lines, f"{self.backend}: {counts}"])


def check(
    backend: str,
    device: torch.device | str,
    dtype: torch.dtype = torch.bfloat16,
    config: ContextParallelConfig | None = None,
    cases: Iterable[str] | None = None,
) -> Report:
    """Run every case, or those named. With a `config`, all its ranks must call this together.

    An exact backend is held to the accuracy rule, and an approximate one to its `error_bound`.
    """
    registry.require(backend)
    known, report = all_cases(), Report(backend)
    names = list(known if cases is None else cases)
    if unknown := set(names) - known.keys():
        raise ValueError(f"cases has {sorted(unknown)}. Choose from {', '.join(known)}.")
    for name in names:
        for backward in [False] if known[name].fp8 else [False, True]:
            label, trial = name + " backward" * backward, _Trial(known[name], dtype, backward)
            try:
                faults = trial.faults(backend, torch.device(device), config)
            except UnsupportedError as error:
                report.refused[label] = (
                    str(error).split("this call: ")[-1].split(". Use backend")[0]
                )
            except Exception as error:
                if config is not None:  # The ranks may be out of step now.
                    raise
                report.wrong[label] = f"it raised {error!r}"
            else:
                if faults:
                    report.wrong[label] = "; ".join(faults)
                else:
                    report.right.append(label)
    return report


class _Trial:
    """One case's tensors. They are made on the CPU, so that all ranks have the same."""

    def __init__(self, case: Case, dtype: torch.dtype, backward: bool) -> None:
        self._case, self._backward = case, backward
        self._dtype = torch.bfloat16 if case.fp8 else dtype
        self._cuts = case.options.get("cu_seqlens_q")
        batch, value_size = 2 if self._cuts is None else 1, case.value_size or case.head_size
        qkv = [
            noise(batch, case.queries, HEADS, case.head_size, seed=1),
            noise(batch, case.keys, case.kv_heads, case.head_size, seed=2),
            noise(batch, case.keys, case.kv_heads, value_size, seed=3) * case.value_scale,
        ]
        self._qkv = [x.to(FP8 if case.fp8 else dtype) for x in qkv]
        self._dout = noise(batch, case.queries, HEADS, value_size, seed=4).to(dtype)
        self._dlse = noise(batch, HEADS, case.queries, seed=5)
        entries = batch if self._cuts is None else len(self._cuts) - 1
        self._descales = noise(3, entries, case.kv_heads, seed=6).mul(0.3).exp()

    def faults(self, backend: str, device: torch.device, config: Any) -> list[str]:
        found, bound = self._run(backend, device, config)
        exact, plain = self._expected(torch.float64), self._expected(self._dtype)
        faults = [] if found.pop("input kept") else ["it changed its input"]
        for name, x in found.items():
            if name == "lse":
                allowed = 2 * bound or (0.03 if self._case.fp8 else 1e-4)
                error = (x - exact[name]).where(x != exact[name], 0).abs().max().item()
            else:
                rule = 2 * _error(plain[name], exact[name]) + torch.finfo(self._dtype).eps
                error, allowed = _error(x, exact[name]), max(rule, bound)
            if not error <= allowed:
                faults.append(f"{name} is off by {error:.2g}, and {allowed:.2g} is allowed")
        return faults

    def _options(self, device: torch.device | str, dtype: torch.dtype) -> dict[str, Any]:
        def moved(x: Tensor) -> Tensor:
            return x.to(self._dtype).to(device, dtype) if x.is_floating_point() else x.to(device)

        return tree_map_only(Tensor, moved, self._case.options)

    def _results(self, qkv: list[Tensor], roots: list[Tensor], seeds: list[Tensor]) -> list[Tensor]:
        if not self._backward:
            return []
        count = 1 + self._case.lse
        return list(torch.autograd.grad(roots[:count], qkv, seeds[:count], materialize_grads=True))

    def _expected(self, dtype: torch.dtype) -> dict[str, Tensor]:
        qkv = [x.double() for x in self._qkv]
        for index, x in enumerate(qkv if self._case.fp8 else []):
            descale = self._descales[index].repeat_interleave(x.shape[2] // self._case.kv_heads, 1)
            if self._cuts is None:
                x *= descale[:, None, :, None]
            else:
                sequences = torch.bucketize(torch.arange(x.shape[1]), self._cuts[1:-1], right=True)
                x *= descale[sequences, :, None]
        qkv = [x.to(dtype, copy=True).requires_grad_(self._backward) for x in qkv]
        out, lse = dense.attention(*qkv, **self._options("cpu", dtype))
        gradients = self._results(qkv, [out, lse], [self._dout.to(out), self._dlse.to(lse)])
        results = {"out": out, "lse": lse, **dict(zip(("dq", "dk", "dv"), gradients, strict=False))}
        return {name: x.detach().double() for name, x in results.items()}

    def _run(self, backend: str, device: torch.device, config: Any) -> tuple[dict[str, Any], float]:
        """The whole results, and the backend's bound on their error."""
        case, packed = self._case, self._cuts is not None
        of_q, of_k = (
            Sharding(config or ContextParallelConfig(), length, case.order)
            for length in (case.queries, case.keys)
        )
        sides = of_q, of_k, of_k
        qkv = [
            side.split(x.to(device, copy=True), 1).requires_grad_(self._backward)
            for side, x in zip(sides, self._qkv, strict=True)
        ]
        given = [x[0] if packed else swap_layout(x, case.layout).contiguous() for x in qkv]
        before = [x.detach().float().clone() for x in given]
        options = self._options(device, self._dtype)
        options |= {"layout": "thd" if packed else case.layout}
        if case.fp8:
            names = "q_descale", "k_descale", "v_descale"
            options |= dict(zip(names, self._descales.to(device), strict=True))
        options |= {"return_lse": case.lse, "backend": backend, "sharding": (of_q, of_k)}
        result = attention(given[0], given[1], given[2], **options)

        out, *lse = result if case.lse else [result]
        roots = [x[None] for x in (out, *lse)] if packed else [swap_layout(out, case.layout), *lse]
        seeds = [of_q.split(self._dout.to(out), 1), of_q.split(self._dlse.to(device), 2)]
        whole = {"out": of_q.gather(roots[0].detach(), 1)}
        if case.lse:
            whole["lse"] = of_q.gather(roots[1].detach(), 2)
        for name, side, x in zip(
            ("dq", "dk", "dv"), sides, self._results(qkv, roots, seeds), strict=False
        ):
            whole[name] = side.gather(x, 1)
        kept = all(x.float().equal(copy) for x, copy in zip(given, before, strict=True))
        found: dict[str, Any] = {name: x.cpu().double() for name, x in whole.items()}
        return found | {"input kept": kept}, _error_bound(given, options)


def _error_bound(qkv: list[Tensor], options: dict[str, Any]) -> float:
    name, problem = describe(qkv[0], qkv[1], qkv[2], **options)
    return registry.choose(name, problem).error_bound(problem)


def _error(found: Tensor, exact: Tensor) -> float:
    return ((found - exact).norm() / exact.norm()).item()
