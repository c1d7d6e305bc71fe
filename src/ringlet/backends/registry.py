"""The known backends, and the choice among them."""

from dataclasses import dataclass

import torch

from ..errors import UnsupportedError
from ..problem import Problem
from .contract import FEATURES, Backend
from .cpu import Cpu
from .cudnn import Cudnn
from .hopper import Hopper
from .portable import Portable
from .reference import Reference
from .torch_efficient import TorchEfficient
from .torch_flash import TorchFlash

# Fastest first, on Hopper with 16-bit input.
_BUILT_IN = [Hopper(), Cudnn(), Portable(), TorchFlash(), TorchEfficient(), Cpu(), Reference()]
BACKENDS: dict[str, Backend] = {backend.name: backend for backend in _BUILT_IN}

NOT_BUILT = ("flash2", "flash3", "flash4", "sage", "npu", "flash_hub", "_flash_3_hub", "sage_hub")

_ALIASES = {  # diffusers' spellings
    "native": "auto",
    "_native_cudnn": "cudnn",
    "_native_flash": "torch_flash",
    "_native_efficient": "torch_efficient",
    "_native_math": "reference",
    "_native_npu": "npu",
    "flash": "flash2",
    "_flash_3": "flash3",
}


@dataclass(frozen=True)
class Explanation:
    """The backend that a call runs on (None if it is refused), and why not each other one."""

    backend: str | None
    passed_over: dict[str, str]

    def __str__(self) -> str:
        reasons = [f"  {name}: {reason}" for name, reason in self.passed_over.items()]
        return "\n".join([f"backend: {self.backend}", "passed over:", *reasons])


def register(backend: Backend) -> None:
    if not isinstance(backend, Backend):
        raise TypeError(f"backend is {backend!r}. Pass an instance of a ringlet.Backend subclass.")
    name = getattr(backend, "name", None)
    taken = ["auto", *(own.name for own in _BUILT_IN), *NOT_BUILT, *_ALIASES]
    if not isinstance(name, str) or not name or name in taken:
        raise ValueError(f"backend.name is {name!r}. Give it a name that Ringlet doesn't use.")
    if unknown := set(backend.features) - FEATURES.keys():
        raise ValueError(f"backend.features has {sorted(unknown)}. Choose from {list(FEATURES)}.")
    BACKENDS[name] = backend


def canonical(name: str) -> str:
    """The backend's own name, or "auto"."""
    if not isinstance(name, str):
        raise TypeError(f"backend is {name!r}. Pass a name, such as 'auto'.")
    own = _ALIASES.get(name, name)
    if own == "auto" or own in BACKENDS:
        return own
    choices = ", ".join(["auto", *BACKENDS])
    if own in NOT_BUILT:
        raise UnsupportedError(f"backend={name!r} isn't built yet. Choose from {choices}.")
    raise ValueError(f"backend={name!r} is unknown. Choose from {choices}.")


def _refusal(backend: Backend, problem: Problem) -> str | None:
    if missing := problem.features - set(backend.features):
        return f"it doesn't support {' or '.join(FEATURES[name] for name in sorted(missing))}"
    return backend.why_unavailable() or backend.why_not(problem)


def _cudnn_beats_hopper(problem: Problem) -> bool:
    """The classes of call in which `ringlet bench sweep` finds that.

    Decoding stays on `hopper`, because cuDNN would build a plan for each new length.
    """
    if problem.features & {"causal", "window"}:
        return False
    backward, large = "backward" in problem.features, problem.head_size > 128
    if problem.queries < 64:
        return backward and (large or problem.heads == problem.kv_heads) and problem.keys >= 256
    if large:  # `hopper` computes all of these as 256.
        return (problem.head_size < 192 and not backward) or problem.keys <= 512
    return problem.head_size <= 64 and problem.keys <= 128 and problem.queries >= 1024


def _by_speed(problem: Problem) -> list[Backend]:
    first: tuple[str, ...] = ()
    if problem.device.type != "cuda":
        first = ("cpu", "reference")
    elif torch.cuda.get_device_capability(problem.device) < (9, 0) or problem.dtype.itemsize != 2:
        # FlashAttention 2 was written for Ampere, and the efficient kernel is made for fp32.
        first = ("torch_flash", "torch_efficient")
    elif _cudnn_beats_hopper(problem):
        first = ("cudnn",)
    elif problem.head_size > 128:
        first = ("hopper", "cudnn", "torch_flash")
    return sorted(_BUILT_IN, key=lambda backend: backend.name not in first)


def choose(name: str, problem: Problem) -> Backend:
    name = canonical(name)
    if name == "auto":
        return next(backend for backend in _by_speed(problem) if not _refusal(backend, problem))
    if reason := _refusal(BACKENDS[name], problem):
        raise UnsupportedError(
            f"backend={name!r} can't run this call: {reason}. "
            f"Use backend={choose('auto', problem).name!r}, which 'auto' picks for it."
        )
    return BACKENDS[name]


def explain_choice(name: str, problem: Problem) -> Explanation:
    name = canonical(name)
    chosen = choose(name, problem).name if name == "auto" else name
    passed_over = {}
    for other, backend in BACKENDS.items():
        if reason := _refusal(backend, problem):
            passed_over[other] = reason
        elif other != chosen and name != "auto":
            passed_over[other] = f"the call names {name!r}"
        elif other != chosen:
            built_in = backend in _BUILT_IN
            passed_over[other] = f"{chosen} is faster" if built_in else "it runs only when named"
    return Explanation(None if chosen in passed_over else chosen, passed_over)
