"""The known backends, and the choice among them."""

from dataclasses import dataclass, replace

import torch

from ..common.errors import UnsupportedError
from ..common.memory import is_capturing
from .bias import DENSE_MASKS
from .contract import FEATURES, Backend, is_rocm
from .cpu import Cpu
from .cudnn import Cudnn, decodes_wrongly
from .hopper import Hopper
from .portable import Portable
from .problem import Problem
from .reference import Reference
from .torch_efficient import TorchEfficient
from .torch_flash import TorchFlash
from .torch_mps import TorchMps
from .vendors import Flash2, Flash3, Flash4, Hub, Npu, Sage, Vendor

# The candidates of `auto`: fastest first, on Hopper with 16-bit input.
_EXACT: list[Backend] = [
    *(Hopper(), Flash3(), Flash4(), Cudnn(), Portable(), TorchFlash(), Flash2(), TorchEfficient()),
    *(Npu(), TorchMps(), Cpu(), Reference()),
]
# The Hub's versions are those of diffusers 0.43. These earlier ones serve if those don't load.
_FLASH2_ON_HUB = Hub("kernels-community/flash-attn2", 3, "flash_attn_interface")
_SAGE_ON_HUB = Hub("kernels-community/sage-attention", 2)
# These are approximate, or would have to be downloaded.
_ONLY_WHEN_NAMED = [
    Sage(),
    Flash2("flash_hub", replace(_FLASH2_ON_HUB, version=4, earlier=_FLASH2_ON_HUB)),
    Flash3("_flash_3_hub", Hub("kernels-community/flash-attn3", 1, "flash_attn_interface")),
    Sage("sage_hub", Hub("SageAttention/sage-attention", 3, earlier=_SAGE_ON_HUB)),
]
BUILT_IN = {backend.name: backend for backend in (*_EXACT, *_ONLY_WHEN_NAMED)}
BACKENDS = dict(BUILT_IN)

# Measured on an H100 with `ringlet bench --eager`. Under so many multiply-adds in Q K, with at
# least 256 keys counted, cuDNN's forward is over before the host has launched it.
_LEAST_FOR_CUDNN = 2**30
# In floating-point operations of both passes. Python's part in `hopper`'s takes about 0.3 ms.
_MOST_FOR_TORCH_FLASH = 7e10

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
    taken = ["auto", *BUILT_IN, *_ALIASES]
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
    keys = 1 << (problem.keys - 1).bit_length()  # See Note [Open key length].
    if problem.queries < 64:
        return backward and (large or problem.heads == problem.kv_heads) and problem.keys >= 256
    rows = problem.batch * problem.heads * problem.queries
    if rows * max(keys, 256) * problem.head_size < _LEAST_FOR_CUDNN:
        return False
    if backward and not problem.eager_training:  # Only its time on the host is then longer.
        return False
    if large:
        return keys <= 512
    return problem.head_size <= 64 and keys <= 128 and problem.queries >= 1024


def _is_short_training(problem: Problem) -> bool:
    """Whether torch's FlashAttention ends both passes before the host has launched `hopper`'s."""
    if "backward" not in problem.features:
        return False
    pairs = max(problem.queries, 128) * max(problem.keys, 128)  # Its tiles are that large.
    pairs //= 2 if "causal" in problem.features and problem.queries >= problem.keys else 1
    return 14 * problem.batch * problem.heads * pairs * problem.head_size < _MOST_FOR_TORCH_FLASH


def _first_choices(problem: Problem) -> tuple[str, ...]:
    if problem.device.type != "cuda":
        return "npu", "torch_mps", "cpu", "reference"
    # Ours read a mask where it is, and skip what it hides. torch's need copies.
    ours = ("hopper", "triton") if problem.features & DENSE_MASKS else ()
    return *ours, *_first_on_a_gpu(problem)


def _first_on_a_gpu(problem: Problem) -> tuple[str, ...]:
    is_before_hopper = torch.cuda.get_device_capability(problem.device) < (9, 0)
    if is_before_hopper or is_rocm() or problem.dtype.itemsize != 2:
        # FlashAttention 2 was written for Ampere, and the efficient kernel is made for fp32.
        # On ROCm, torch's kernels are tuned for the GPU, and ours isn't.
        return "torch_flash", "flash2", "torch_efficient"
    if problem.queries == 1 and decodes_wrongly(problem.device):
        # `cudnn` would have to run its kernel for many queries. It comes after all of these.
        return "flash4", "torch_flash", "flash2", "triton", "torch_efficient"
    first: tuple[str, ...] = ()
    if _cudnn_beats_hopper(problem):
        first = ("cudnn",)
    elif problem.head_size > 128:
        first = ("hopper", "flash3", "flash4", "cudnn", "torch_flash")
    return (
        ("torch_flash", *first) if problem.eager_training and _is_short_training(problem) else first
    )


def _by_speed(problem: Problem) -> list[Backend]:
    first = _first_choices(problem)
    if _is_short_training(problem) and is_capturing(problem.device):
        # This call wasn't warmed up on a side stream, so no other kernel is known to be loaded.
        first = ("torch_flash", *first)
    return [BUILT_IN[name] for name in dict.fromkeys([*first, *(x.name for x in _EXACT)])]


def is_built_in(name: str) -> bool:
    """For a canonical name."""
    return name == "auto" or name in BUILT_IN


def size_class(name: str, problem: Problem) -> tuple[object, ...]:
    """All of a problem on which `choose` depends, given its signature and this canonical name."""
    sizes = problem.features, problem.heads, problem.kv_heads, problem.head_size, problem.value_size
    if is_built_in(name):
        return *sizes, _first_choices(problem), problem.queries == problem.keys
    return *sizes, problem.batch, problem.queries, problem.keys


def choose(name: str, problem: Problem) -> Backend:
    name = canonical(name)
    if name == "auto":
        return next(
            backend
            for backend in _by_speed(problem)
            if not (_refusal(backend, problem) or _failure(backend, problem, named=False))
        )
    backend = BACKENDS[name]
    if reason := _refusal(backend, problem) or _failure(backend, problem, named=True):
        exact = choose("auto", replace(problem, features=problem.features - {"quantize"}))
        raise UnsupportedError(
            f"backend={name!r} can't run this call: {reason}. "
            f"Use backend={exact.name!r}, which 'auto' picks for it."
        )
    return backend


def _failure(backend: Backend, problem: Problem, named: bool) -> str | None:
    if not named and backend.error_bound(problem):
        return "it would be approximate, and so runs only when named"
    return backend.why_it_fails(problem)


def require(name: str, argument: str = "backend") -> None:
    """Raise unless this machine has the backend. That downloads a Hub kernel."""
    if backend := BACKENDS.get(canonical(name)):
        reason = backend.why_unavailable()
        if not reason and isinstance(backend, Vendor):
            reason = backend.why_not_loaded()
        if reason:
            raise UnsupportedError(
                f"{argument} {name} is missing: {reason}. Or use {argument} auto."
            )


def loaded(name: str) -> str:
    """The canonical name, for a model to hold. As in diffusers, a vendor's kernel loads now."""
    if isinstance(BACKENDS.get(canonical(name)), Vendor):
        require(name)
    return canonical(name)


def explain_choice(name: str, problem: Problem) -> Explanation:
    name = canonical(name)
    chosen = BACKENDS[name] if name != "auto" else choose(name, problem)
    ranking = _by_speed(problem)
    tried = [chosen] if name != "auto" else ranking[: ranking.index(chosen)]
    passed_over = {}
    for other, backend in BACKENDS.items():
        reason = _refusal(backend, problem)
        if not reason and backend in tried:
            reason = _failure(backend, problem, named=name != "auto")
        if reason:
            passed_over[other] = reason
        elif backend is not chosen and name != "auto":
            passed_over[other] = f"the call names {name!r}"
        elif backend is not chosen:
            faster = f"{chosen.name} is faster"
            passed_over[other] = faster if backend in ranking else "it runs only when named"
    return Explanation(None if chosen.name in passed_over else chosen.name, passed_over)
