"""The host's side of the forward kernel: tile sizes, the schedule, and a short launch path."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from .compat import TESTED_ON_GPU as TESTED_ON_GPU
from .compat import BareDescriptor, starter
from .forward import hopper_attention_forward
from .handoff import record_floats
from .tile import ROWS

_LOG2_E = math.log2(math.e)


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


class _Launch(NamedTuple):
    """All of a launch that doesn't depend on addresses. Host time can exceed a small kernel's."""

    start: Callable[..., None]
    geometries: list[tuple[Any, Any]]  # the shapes and strides of q, k and v, heads first
    needs_copy: bool
    lse_shape: tuple[int, int, int]
    workspace_floats: int
    sizes: tuple[int, ...]


def _fits_tma(strides: tuple[int, ...]) -> bool:
    """TMA needs rows that are contiguous and start on multiples of 16 bytes."""
    return strides[3] == 1 and not any(stride % 8 for stride in strides[:3])


@functools.lru_cache(maxsize=1024)
def _prepare(
    device: int,
    dtypes: tuple[torch.dtype, torch.dtype],
    q_shape: torch.Size,
    k_shape: torch.Size,
    strides: tuple[tuple[int, ...], ...],
    may_share: bool,
) -> _Launch:
    (batch, queries, heads, head_size), (_, keys, kv_heads, _) = q_shape, k_shape
    tiling = TILINGS[head_size]
    tiles = batch * heads * -(-queries // (ROWS.value * tiling.groups))
    multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count
    division = divide(tiles, -(-keys // tiling.keys), multiprocessors, may_share)
    records = division.programs * tiling.groups if division.share else 0

    def heads_first(values: Any) -> tuple[int, ...]:
        return values[0], values[2], values[1], values[3]

    shapes = map(heads_first, (q_shape, k_shape, k_shape))
    return _Launch(
        starter(compile_forward(device, *dtypes, head_size), device, division.programs),
        list(zip(shapes, map(heads_first, strides[:3]), strict=True)),
        not all(map(_fits_tma, strides[:3])),
        (batch, heads, queries),
        records * record_floats.fn(ROWS.value, head_size),
        (
            *(stride // head_size for stride in heads_first(strides[3])[:3]),
            *(heads, heads // kv_heads, queries, keys),
            *(*division[1:], tiling.groups, tiling.stages),
        ),
    )


def forward(q: Tensor, k: Tensor, v: Tensor, out: Tensor, scale: float, may_share: bool) -> Tensor:
    """Fill `out` and return the LSE. Tensors are [batch, tokens, heads, size], none empty."""
    device = q.get_device()
    if device != torch.cuda.current_device():
        with torch.cuda.device(device):
            return forward(q, k, v, out, scale, may_share)
    strides = q.stride(), k.stride(), v.stride(), out.stride()
    launch = _prepare(device, (q.dtype, out.dtype), q.shape, k.shape, strides, may_share)
    if launch.needs_copy or (q.data_ptr() | k.data_ptr() | v.data_ptr()) % 16:
        q, k, v = (
            x
            if _fits_tma(x.stride()) and x.data_ptr() % 16 == 0
            else x.clone(memory_format=torch.contiguous_format)
            for x in (q, k, v)
        )
        return forward(q, k, v, out, scale, may_share)
    lse = q.new_empty(*launch.lse_shape, dtype=torch.float32)
    workspace = lse.new_empty(launch.workspace_floats) if launch.workspace_floats else lse
    of_q, of_k, of_v = launch.geometries
    launch.start(
        BareDescriptor(q, *of_q),
        BareDescriptor(k, *of_k),
        BareDescriptor(v, *of_v),
        out.data_ptr(),
        lse.data_ptr(),
        workspace.data_ptr(),
        scale * _LOG2_E,
        *launch.sizes,
    )
    return lse
