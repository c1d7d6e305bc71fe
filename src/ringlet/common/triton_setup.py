"""Whether Triton can work on this machine, and what to advise if not."""

import functools
import importlib.metadata
import importlib.util
import re
import sys

import torch

# Triton parses source as it compiles. In these Pythons, `ast.parse` raises a SystemError if another
# thread enters it during a garbage collection (CPython's issue 106905).
_COMPILES_IN_THREADS = not (3, 11) <= sys.version_info < (3, 11, 8)


def compiling_threads(jobs: int) -> int:
    return jobs if _COMPILES_IN_THREADS else 1


def install_advice() -> str:
    """torch pins its Triton, and `torch.compile` may break on any other."""
    required = importlib.metadata.requires("torch") or []
    pins = [line.split(";")[0].strip() for line in required if re.match(r"triton\s*[=~]=", line)]
    return f"run `pip install '{pins[0] if pins else 'triton>=3.6'}'`"


def runs_triton(device: torch.device, oldest: tuple[int, int] = (8, 0)) -> bool:
    """Whether our small Triton kernels should stand in for plain PyTorch on this device."""
    nvidia = device.type == "cuda" and torch.version.cuda and importlib.util.find_spec("triton")
    return bool(
        nvidia and torch.cuda.get_device_capability(device) >= oldest and not why_no_driver()
    )


@functools.cache
def why_no_driver() -> str | None:
    """Triton imports anywhere, but builds a C module before its first launch on a GPU."""
    import triton

    try:
        triton.runtime.driver.active  # noqa: B018
    except Exception as error:  # It may lack a compiler, Python.h or libcuda.
        cause = " ".join(str(error).split())[:200]
        return (
            f"Triton can't build its driver ({cause}); install a C compiler such as gcc, and "
            "Python's headers, or name a compiler in the CC environment variable"
        )
    return None
