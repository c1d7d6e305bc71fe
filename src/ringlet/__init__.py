"""Attention for PyTorch on the fastest kernel at hand, on one device or across many."""

from .backends.contract import Backend
from .difference import Difference
from .errors import UnsupportedError
from .functional import attention, explain, register_backend, use_backend
from .kernels.call import Call
from .models import compile, disable_parallelism, enable_parallelism, set_attention_backend, verify
from .parallel.config import ContextParallelConfig, ParallelConfig
from .parallel.sharding import Sharding
from .problem import Problem
from .registration import register_with_transformers
from .sdpa import scaled_dot_product_attention

__all__ = [
    "Backend",
    "Call",
    "ContextParallelConfig",
    "Difference",
    "ParallelConfig",
    "Problem",
    "Sharding",
    "UnsupportedError",
    "attention",
    "compile",
    "disable_parallelism",
    "enable_parallelism",
    "explain",
    "register_backend",
    "scaled_dot_product_attention",
    "set_attention_backend",
    "use_backend",
    "verify",
]

register_with_transformers()
