"""What each rank and each command would otherwise do for itself, done once before they are forked.

Ringlet isn't imported, so that a script which forgets to import a part of it still fails.
"""

import diffusers.pipelines.flux.pipeline_flux  # noqa: F401
import peft  # noqa: F401
import pytest  # noqa: F401
import torch._inductor.compile_fx
import torch.distributed.run
from torch._inductor import codecache
from torch._inductor.fx_passes import joint_graph
from triton.runtime.cache import triton_key

# A first `torch.compile` hashes the files of torch and Triton, and traces Inductor's patterns.
codecache.torch_key()
triton_key()
joint_graph.lazy_init(torch.device("cpu"))
