"""Keeping attention's output and LSE, so that checkpointing repeats everything but attention."""

import contextlib
import threading
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import create_selective_checkpoint_contexts

from ..execution import executor
from ..execution.inputs import Inputs
from ..execution.plan import Plan


class _Result(NamedTuple):
    out: Tensor
    lse: Tensor
    versions: tuple[int, int]


class KeptResults:
    """Those of one checkpointed function's calls, in their order."""

    def __init__(self) -> None:
        self.results: dict[int, _Result] = {}
        self._calls, self._reuses = 0, False

    def recording(self) -> contextlib.AbstractContextManager[None]:
        return _Pass(self, reuses=False)

    def reusing(self) -> contextlib.AbstractContextManager[None]:
        """It may be entered again, as for `retain_graph`, but each result is handed out once."""
        return _Pass(self, reuses=True)

    def forward(self, plan: Plan, inputs: Inputs) -> tuple[Tensor, Tensor]:
        self._calls += 1
        kept = self.results.pop(self._calls, None) if self._reuses else None
        if kept and kept.versions == (kept.out._version, kept.lse._version):  # not written to since
            return kept.out.detach(), kept.lse.detach()
        out, lse = executor.forward(plan, inputs)
        assert lse is not None
        if not self._reuses:
            versions = out._version, lse._version
            self.results[self._calls] = _Result(out.detach(), lse.detach(), versions)
        return out, lse


class _Current(threading.local):
    kept: KeptResults | None = None


current = _Current()


class _Pass(contextlib.AbstractContextManager):
    def __init__(self, kept: KeptResults, reuses: bool) -> None:
        self._kept, self._reuses = kept, reuses

    def __enter__(self) -> None:
        self._kept._calls, self._kept._reuses = 0, self._reuses
        self._outer, current.kept = current.kept, self._kept

    def __exit__(self, *error: Any) -> None:
        current.kept = self._outer


def keep_attention() -> tuple[Any, Any]:
    """A `context_fn` for `torch.utils.checkpoint.checkpoint`, with `use_reentrant=False`.

    Attention's output and LSE are kept, so the recomputation repeats neither its kernels nor its
    collectives. That takes about as much memory as q. Pass it on every rank or on none.
    """
    if torch.compiler.is_compiling():
        return create_selective_checkpoint_contexts([torch.ops.ringlet.attention.default])
    kept = KeptResults()
    return kept.recording(), kept.reusing()


def is_checkpointed() -> bool:
    """Whether what autograd saves now is dropped, to be computed again."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"
