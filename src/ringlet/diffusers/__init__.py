"""A drop-in for diffusers' context parallelism: import the configs from here instead.

Importing this lets diffusers' own `from_pretrained(parallel_config=...)`, `enable_parallelism` and
`set_attention_backend` take Ringlet's configs and backends. Other models are left as they are.
"""

from ..parallel.config import ContextParallelConfig, ParallelConfig
from . import drop_in
from .fp8_weights import quantize_weights
from .plans import plan_for
from .plans.model_plan import ModelPlan

__all__ = ["ContextParallelConfig", "ModelPlan", "ParallelConfig", "plan_for", "quantize_weights"]

drop_in.install()
