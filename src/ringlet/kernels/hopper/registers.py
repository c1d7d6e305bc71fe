"""How a warpgroup's matrices lie in its registers.

Of each 16 x 8 block of an accumulator, a thread holds rows r and r + 8 and columns 2c and 2c + 1,
where 4r + c is its lane. Reshaped to [rows, strips of 8 columns, c, 2], the last and the second
dimensions lie within a thread.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

ROWS = gl.constexpr(64)  # for each warpgroup: the height of one wgmma
VECTOR = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))  # in shared memory


@gluon.constexpr_function
def accumulator_layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def accumulator(COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.zeros([ROWS, COLUMNS], gl.float32, accumulator_layout(COLUMNS))


@gluon.jit
def as_operand(matrix: gl.tensor, COLUMNS: gl.constexpr) -> gl.tensor:
    """A 16-bit accumulator, as the left side of a GEMM with that many columns."""
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, accumulator_layout(COLUMNS), 2)
    return gl.convert_layout(matrix, OPERAND, assert_trivial=True)


@gluon.jit
def by_lane(matrix: gl.tensor) -> gl.tensor:
    return matrix.reshape([matrix.shape[0], matrix.shape[1] // 8, 4, 2])


@gluon.jit
def half_of(matrix: gl.tensor, HALF: gl.constexpr) -> gl.tensor:
    """The left or right half of an accumulator."""
    COLUMNS: gl.constexpr = matrix.shape[1] // 2
    half = gl.split(matrix.reshape([ROWS, 2, COLUMNS]).permute(0, 2, 1))[HALF]
    return gl.convert_layout(half, accumulator_layout(COLUMNS), assert_trivial=True)


@gluon.jit
def side_by_side(left: gl.tensor, right: gl.tensor) -> gl.tensor:
    COLUMNS: gl.constexpr = left.shape[1] * 2
    whole = gl.join(left, right).permute(0, 2, 1).reshape([ROWS, COLUMNS])
    return gl.convert_layout(whole, accumulator_layout(COLUMNS), assert_trivial=True)


@gluon.constexpr_function
def _axis_layout(layout: object, axis: int) -> gl.SliceLayout:
    for other in (3, 2, 1, 0):
        layout = layout if other == axis else gl.SliceLayout(other, layout)
    return layout


@gluon.jit
def along(AXIS: gl.constexpr, SIZE: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """The indices of one of four dimensions, ready to broadcast."""
    indices = gl.arange(0, SIZE, _axis_layout(LAYOUT, AXIS))
    for other in gl.static_range(4):
        if other != AXIS:
            indices = gl.expand_dims(indices, other)
    return indices


@gluon.jit
def opaque(x: gl.tensor) -> gl.tensor:
    """`x`, through an instruction that Triton may neither move nor drop."""
    OPERANDS: gl.constexpr = "=f,f" if x.dtype == gl.float32 else "=r,r"
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", OPERANDS, [x], x.dtype, False, 1)


@gluon.constexpr_function
def _rounding(dtype: gl.dtype) -> str:
    return f"cvt.rn.{'bf16' if dtype == gl.bfloat16 else 'f16'}x2.f32 $0, $2, $1;"


@gluon.jit
def rounded_now(x: gl.tensor, HALF: gl.constexpr) -> gl.tensor:
    """`x.to(HALF)`, which Triton may not put off, so that `x` frees its registers."""
    return gl.inline_asm_elementwise(_rounding(HALF), "=r,f,f", [x], HALF.value, False, 2)


@gluon.constexpr_function
def _widening(dtype: gl.dtype) -> str:
    if dtype == gl.bfloat16:
        return "{ .reg .b32 x; mov.b32 x, $2; shl.b32 $0, x, 16; and.b32 $1, x, 0xffff0000; }"
    return "{ .reg .b16 x, y; mov.b32 {x, y}, $2; cvt.f32.f16 $0, x; cvt.f32.f16 $1, y; }"


@gluon.jit
def widened_now(x: gl.tensor) -> gl.tensor:
    """`x.to(gl.float32)`, which Triton may not do earlier."""
    return gl.inline_asm_elementwise(_widening(x.dtype), "=r,=r,r", [x], gl.float32, False, 2)
