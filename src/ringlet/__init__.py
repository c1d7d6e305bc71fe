"""Attention for PyTorch on the fastest kernel at hand, on one device or across many."""

from .backends.contract import Backend
from .backends.problem import Problem
from .common.errors import UnsupportedError
from .dispatch.calls import attention, explain, register_backend
from .dispatch.default_backend import use_backend
from .dispatch.kept import keep_attention
from .dispatch.sdpa import scaled_dot_product_attention
from .kernels.common.call import Call
from .launcher.calls import launch
from .masks.block_sparse import BlockSparseMask
from .models.calls import (
    compile,
    disable_parallelism,
    enable_parallelism,
    set_attention_backend,
    verify,
)
from .models.difference import Difference
from .models.registration import register_with_transformers
from .parallel.config import ContextParallelConfig, ParallelConfig
from .parallel.sharding import Sharding

__all__ = [
    "Backend",
    "BlockSparseMask",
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
    "keep_attention",
    "launch",
    "register_backend",
    "scaled_dot_product_attention",
    "set_attention_backend",
    "use_backend",
    "verify",
]

register_with_transformers()
