"""Several linear layers in one persistent kernel.

With a few hundred rows, one layer has too few tiles to fill the SMs evenly, and a layer of 64 rows
only waits for its weights. Together their tiles fill the gaps. The host lists each program's tiles.
A warpgroup takes 64 rows of a tile, and one that has none leaves the tensor cores to the others.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma

from ..common.gelu import gelu_divisor
from .compat import tma_load
from .global_memory import UNIT, GlobalTensor, store_rows
from .linear_schedule import STEP, Tile
from .panels import wait_for_sums
from .pipeline import Pipeline, follow_earlier_kernels, open_pipeline
from .registers import ROWS, accumulator_layout, half_of

DEPTH = gl.constexpr(STEP)


class Result(NamedTuple):
    """Of one layer."""

    data: Any
    rows: Any
    features: Any  # in units
    bias: Any


class _Params(NamedTuple):
    weights: Pipeline
    inputs: gl.shared_memory_descriptor  # a slot for each warpgroup, beside each of the weights'
    table: gl.tensor


@gluon.jit
def _tile(params: _Params, turn: gl.tensor) -> Tile:
    row = params.table + (turn * gl.num_programs(0) + gl.program_id(0)) * 8
    return Tile(*[gl.load(row + field) for field in (0, 1, 2, 3, 4, 5, 6)])


@gluon.jit
def _load_step(
    params: _Params,
    x: tma.tensor_descriptor,
    weight: tma.tensor_descriptor,
    tile: Tile,
    step: gl.tensor,
    number: gl.tensor,
    T: gl.constexpr,
) -> None:
    OF_WEIGHTS: gl.constexpr = T.panels * weight.block_type.nbytes
    params.weights.acquire(number)
    slot = params.weights.index(number)
    filled = params.weights.filled.index(slot)
    for groups in gl.static_range(1, T.groups + 1):
        mbarrier.expect(
            filled, OF_WEIGHTS + groups * x.block_type.nbytes, pred=tile.groups == groups
        )
    for panel in gl.static_range(gl.constexpr(T.panels)):
        place = [0, 0, tile.left + panel * T.panel_width, step * DEPTH]
        tma_load(weight, place, filled, params.weights.slots.index(slot * T.panels + panel))
    for group in gl.static_range(gl.constexpr(T.groups)):
        place = [0, 0, tile.top + group * ROWS, step * DEPTH]
        own = params.inputs.index(slot * T.groups + group)
        tma_load(x, place, filled, own, pred=group < tile.groups)


@gluon.jit
def _producer(params: _Params, xs: gl.tuple, weights: gl.tuple, T: gl.constexpr) -> None:
    turn, number = gl.to_tensor(0), gl.to_tensor(0)
    tile = _tile(params, turn)
    follow_earlier_kernels()
    while tile.steps > 0:
        turn += 1
        following = _tile(params, turn)
        for layer in gl.static_range(len(xs)):
            if tile.layer == layer:
                for step in range(tile.steps):
                    _load_step(params, xs[layer], weights[layer], tile, step, number + step, T)
        number += tile.steps
        tile = following


@gluon.jit
def _biases(result: Result, tile: Tile, PANEL: gl.constexpr, T: gl.constexpr) -> gl.tensor:
    """The sums start from them, so that the wait for them hides behind that for the first step."""
    columns = gl.arange(0, T.panel_width, gl.SliceLayout(0, accumulator_layout(T.panel_width)))
    columns += gl.multiple_of(tile.left, 16) + PANEL * T.panel_width
    wanted = (tile.has_bias != 0) & (columns < result.features * UNIT)
    bias = gl.load(gl.multiple_of(result.bias, 16) + columns, wanted, 0.0)
    return bias.to(gl.float32)[None, :].broadcast_to(ROWS, T.panel_width)


@gluon.jit
def _start_step(x: gl.tensor, panels: gl.tuple, sums: gl.tuple) -> gl.tuple:
    pending = ()
    for i in gl.static_range(len(panels)):
        pending += (warpgroup_mma(x, panels[i].permute([1, 0]), sums[i], is_async=True),)  # type: ignore[assignment]
    return pending


@gluon.jit
def _multiply(
    params: _Params,
    sums: gl.tuple,
    first: gl.tensor,
    stop: gl.tensor,
    GROUP: gl.constexpr,
    T: gl.constexpr,
) -> gl.tuple:
    # Each narrow panel would read the rows from shared memory again, which can't keep up.
    IN_REGISTERS: gl.constexpr = T.panel_width == 64
    weights = params.weights
    for number in range(first, stop):
        weights.wait(number)
        x = params.inputs.index(weights.index(number) * T.groups + GROUP).reshape([ROWS, DEPTH])
        if IN_REGISTERS:
            x = x.load(gl.DotOperandLayout(0, accumulator_layout(T.panel_width), 2))
            sums = wait_for_sums(0, _start_step(x, weights.tiles(number), sums))
            weights.release(number)
        else:
            sums = wait_for_sums(T.panels, _start_step(x, weights.tiles(number), sums))
            mbarrier.arrive(weights.freed.index(weights.index(number - 1)), pred=number > first)
    if not IN_REGISTERS:
        sums = wait_for_sums(0, sums)
        weights.release(stop - 1)
    return sums


@gluon.jit
def _gelu(x: gl.tensor) -> gl.tensor:
    reciprocal: gl.constexpr = "rcp.approx.ftz.f32 $0, $1;"
    return x * gl.inline_asm_elementwise(reciprocal, "=f,f", [gelu_divisor(x)], gl.float32, True, 1)


@gluon.jit
def _store(result: Result, tile: Tile, top: gl.tensor, left: gl.tensor, sums: gl.tensor) -> None:
    if sums.shape[1] > 64:  # In parts, to spare registers and shared memory
        _store(result, tile, top, left, half_of(sums, 0))
        _store(result, tile, top, left + sums.shape[1] // 2, half_of(sums, 1))
    else:
        if tile.has_gelu != 0:
            sums = _gelu(sums)
        rows = top + gl.arange(0, ROWS, gl.SliceLayout(1, sums.type.layout))
        # Each part counts as a head, of the features that are left.
        strides, head = (0, result.features, 1), left // UNIT
        out = GlobalTensor(gl.multiple_of(result.data, 16), strides, result.features - head, 1.0)
        store_rows(out, head, head, rows, rows < result.rows, sums)


@gluon.jit
def _consumer(params: _Params, results: gl.tuple, GROUP: gl.constexpr, T: gl.constexpr) -> None:
    turn, number = gl.to_tensor(0), gl.to_tensor(0)
    tile = _tile(params, turn)
    follow_earlier_kernels()
    while tile.steps > 0:
        result = results[0]
        for layer in gl.static_range(1, len(results)):
            if tile.layer == layer:
                result = results[layer]
        if GROUP < tile.groups:
            sums = ()
            for panel in gl.static_range(gl.constexpr(T.panels)):
                sums += (_biases(result, tile, panel, T),)  # type: ignore[assignment]
            sums = _multiply(params, sums, number, number + tile.steps, GROUP, T)
            for panel in gl.static_range(len(sums)):
                left = tile.left + panel * T.panel_width
                _store(result, tile, tile.top + GROUP * ROWS, left, sums[panel])
        else:
            for idle in range(number, number + tile.steps):
                params.weights.wait(idle)
                params.weights.release(idle)
        number += tile.steps
        turn += 1
        tile = _tile(params, turn)


@gluon.jit
def hopper_linears(
    x0: tma.tensor_descriptor,  # Triton can't launch with descriptors in a tuple.
    x1: tma.tensor_descriptor,
    x2: tma.tensor_descriptor,
    x3: tma.tensor_descriptor,
    x4: tma.tensor_descriptor,
    x5: tma.tensor_descriptor,
    w0: tma.tensor_descriptor,
    w1: tma.tensor_descriptor,
    w2: tma.tensor_descriptor,
    w3: tma.tensor_descriptor,
    w4: tma.tensor_descriptor,
    w5: tma.tensor_descriptor,
    results: gl.tuple,
    table: gl.tensor,
    T: gl.constexpr,
) -> None:
    of_inputs: gl.constexpr = [T.stages * T.groups] + x0.block_type.shape
    of_weights: gl.constexpr = [T.stages * T.panels] + w0.block_type.shape
    inputs = gl.allocate_shared_memory(x0.dtype, of_inputs, x0.layout)
    weights = gl.allocate_shared_memory(w0.dtype, of_weights, w0.layout)
    params = _Params(open_pipeline(weights, 1, T.groups, T.panels), inputs, table)
    xs, ws = (x0, x1, x2, x3, x4, x5), (w0, w1, w2, w3, w4, w5)
    if T.groups == 2:
        gl.warp_specialize(
            [
                (_consumer, (params, results, 0, T)),
                (_consumer, (params, results, 1, T)),
                (_producer, (params, xs, ws, T)),
            ],
            [4, 1],
            [232, 40],
        )
    else:
        gl.warp_specialize(
            [
                (_consumer, (params, results, 0, T)),
                (_consumer, (params, results, 1, T)),
                (_consumer, (params, results, 2, T)),
                (_producer, (params, xs, ws, T)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )
