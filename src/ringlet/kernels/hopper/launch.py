"""The host's side of the forward kernel: tile sizes, the schedule, and a short launch path."""

import functools
import math
from typing import Any, NamedTuple

import torch
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from .compat import TESTED_ON_GPU as TESTED_ON_GPU
from .compat import BareDescriptor
from .forward import hopper_attention_forward
from .handoff import record_floats
from .tile import ROWS


class Tiling(NamedTuple):
    groups: int  # warpgroups, of 64 queries each
    keys: int  # in one step
    stages: int  # steps of K and V held in shared memory


class Division(NamedTuple):
    """The grid's size, and then the fields of a `Schedule`."""

    programs: int
    steps: int
    whole_tiles: int
    share: int
    shared_steps: int


# At head size 128, a third stage doesn't fit in shared memory. At 64, the softmax takes as long as
# the products, and a third warpgroup hides it better.
TILINGS = {128: Tiling(2, 128, 2), 64: Tiling(3, 128, 3)}


# Publishing and merging a piece takes about as long as this many steps.
_SHARING_COST = 2
# A failed shared tile is redone whole by one program. So that this stays within a bounded multiple
# of the usual time, sharing may shorten the kernel to this fraction at most.
_SHORTEST = 0.8


def divide(tiles: int, steps: int, multiprocessors: int, may_share: bool) -> Division:
    rounds, left_over = divmod(tiles, multiprocessors)
    even_share = -(-left_over * steps // multiprocessors)
    share = max(even_share, math.ceil(steps * (_SHORTEST - rounds)), steps // 8, 1)
    if may_share and left_over and share + _SHARING_COST < steps:
        return Division(multiprocessors, steps, tiles - left_over, share, left_over * steps)
    return Division(min(tiles, multiprocessors), steps, tiles, 0, 0)


@functools.cache
def compile_forward(device: int, dtype: torch.dtype, out_dtype: torch.dtype, head_size: int) -> Any:
    """Compile for the current device, whose index only keys the cache."""
    tiling = TILINGS[head_size]

    def descriptor(rows: int) -> TensorDescriptor:
        block = [1, 1, rows, head_size]
        element = gl.bfloat16 if dtype == torch.bfloat16 else gl.float16
        layout = gl.NVMMASharedLayout.get_default_for(block, element)
        example = torch.empty(block, dtype=dtype, device="meta")
        return TensorDescriptor.from_tensor(example, block, layout)

    return hopper_attention_forward.warmup(
        *(descriptor(rows) for rows in (ROWS.value, tiling.keys, tiling.keys)),
        *(out_dtype, torch.float32, torch.float32),
        1.0,
        *[0] * 11,
        tiling.groups,
        tiling.stages,
        grid=(1,),
        num_warps=4,
        enable_fp_fusion=True,
        maxnreg=168 if tiling.groups == 2 else 128,
    )


def _describe(x: torch.Tensor) -> BareDescriptor:
    batch, tokens, heads, width = x.shape
    batch_stride, token_stride, head_stride, last_stride = x.stride()
    # TMA needs rows that are contiguous and start on multiples of 16 bytes.
    if last_stride != 1 or (batch_stride | token_stride | head_stride) % 8 or x.data_ptr() % 16:
        return _describe(x.clone(memory_format=torch.contiguous_format))
    return BareDescriptor(
        x, (batch, heads, tokens, width), (batch_stride, head_stride, token_stride, 1)
    )


@functools.lru_cache(maxsize=1024)
def _launch_sizes(
    device: int, all_heads: int, queries: int, keys: int, head_size: int, may_share: bool
) -> tuple[Division, int]:
    """The division of the work, and the floats of workspace that it needs."""
    tiling = TILINGS[head_size]
    tiles = all_heads * -(-queries // (ROWS.value * tiling.groups))
    multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count
    division = divide(tiles, -(-keys // tiling.keys), multiprocessors, may_share)
    records = division.programs * tiling.groups if division.share else 0
    return division, records * record_floats.fn(ROWS.value, head_size)


def forward(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    scale: float,
    may_share: bool,
) -> torch.Tensor:
    """Fill `out` and return the LSE. Tensors are [batch, tokens, heads, size], none empty."""
    device = q.get_device()
    if device != torch.cuda.current_device():
        with torch.cuda.device(device):
            return forward(q, k, v, out, scale, may_share)
    batch, queries, heads, head_size = q.shape
    _, keys, kv_heads, _ = k.shape
    division, floats = _launch_sizes(device, batch * heads, queries, keys, head_size, may_share)
    lse = q.new_empty((batch, heads, queries), dtype=torch.float32)
    workspace = lse.new_empty(floats) if floats else lse
    batch_stride, query_stride, head_stride, _ = out.stride()
    tiling = TILINGS[head_size]
    compile_forward(device, q.dtype, out.dtype, head_size)[division.programs, 1, 1](
        _describe(q),
        _describe(k),
        _describe(v),
        out.data_ptr(),
        lse.data_ptr(),
        workspace.data_ptr(),
        scale * math.log2(math.e),
        batch_stride // head_size,
        head_stride // head_size,
        query_stride // head_size,
        heads,
        heads // kv_heads,
        queries,
        keys,
        *division[1:],
        tiling.groups,
        tiling.stages,
    )
    return lse
