"""Kernels that are installed apart, or come from the Hugging Face Hub. None loads on import."""

from .flash2 import Flash2
from .flash3 import Flash3
from .flash4 import Flash4
from .npu import Npu
from .sage import Sage
from .sources import Hub
from .vendor import Vendor

__all__ = ["Flash2", "Flash3", "Flash4", "Hub", "Npu", "Sage", "Vendor"]
