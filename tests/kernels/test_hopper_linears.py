"""Several linear layers in one kernel."""

import collections
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from ringlet.compiler import linears_op
from ringlet.kernels.hopper import linear_schedule
from ringlet.kernels.hopper.linear_schedule import MOST_LAYERS, layer_of
from tests.support.cases import GPU, noise

TILINGS = linear_schedule._TILINGS
PLAIN, BIAS, GELU = (False, False), (True, False), (True, True)
QKV_OF_TWO_STREAMS = [(512, 3072, 3072, *PLAIN), (64, 3072, 3072, *PLAIN)] * 3


@settings(max_examples=30)
@given(
    st.lists(st.tuples(*[st.integers(1, 900)] * 3), min_size=1, max_size=MOST_LAYERS),
    st.sampled_from(TILINGS),
    st.integers(1, 140),
)
def test_a_schedule_has_each_block_of_each_result_once(shapes, tiling, sms):
    layers = tuple(layer_of(*shape, *PLAIN) for shape in shapes)
    lists = linear_schedule.schedule_in(layers, tiling, sms).tiles
    assert len(lists) <= sms and all(lists)
    found = collections.Counter(
        (tile.layer, tile.top + 64 * group, tile.left, tile.steps)
        for tiles in lists
        for tile in tiles
        for group in range(tile.groups)
    )
    assert found == {
        (n, top, left, -(-inputs // 64)): 1
        for n, (rows, inputs, features) in enumerate(shapes)
        for top in range(0, rows, 64)
        for left in range(0, features, tiling.panels * tiling.panel_width)
    }


def operands(shapes, dtype=torch.bfloat16):
    """Inputs and weights are parts of wider matrices, and have NaN all round them."""

    def inside_nan(x):
        return F.pad(x, (8, 16 + -x.shape[1] % 8, 1, 1), value=torch.nan).to("cuda", dtype)[
            1:-1, 8 : 8 + x.shape[1]
        ]

    xs, weights, biases = [], [], []
    for n, (rows, inputs, features, has_bias, _) in enumerate(shapes):
        xs.append(inside_nan(3 * noise(rows, inputs, seed=n)))
        weights.append(inside_nan(noise(features, inputs, seed=n + 9) * inputs**-0.5).T)
        biases.append(noise(features, seed=n).to("cuda", dtype) if has_bias else None)
    return xs, weights, biases, [shape[4] for shape in shapes]


def assert_exact(outs, xs, weights, biases, gelus):
    for out, x, weight, bias, gelu in zip(outs, xs, weights, biases, gelus, strict=True):
        exact = x.double() @ weight.double() + (0 if bias is None else bias)
        exact = F.gelu(exact, approximate="tanh") if gelu else exact
        torch.testing.assert_close(out.double(), exact, rtol=torch.finfo(x.dtype).eps, atol=1e-4)


@GPU
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("tiling", TILINGS, ids=str)
def test_any_sizes(tiling, dtype, poisoned):
    for shapes in [
        [(1, 1, 8, *BIAS)],
        [(577, 200, 9000, *GELU), (63, 1029, 264, *PLAIN)],
        [(65 + 64 * n, 64 * n + 64, 2432, *(PLAIN, BIAS, GELU)[n % 3]) for n in range(MOST_LAYERS)],
    ]:
        given, layers = operands(shapes, dtype), tuple(layer_of(*shape) for shape in shapes)
        assert_exact(linears_op._host().linears(*given[:3], layers, tiling), *given)


@GPU
def test_the_op_takes_the_kernel_and_replays():
    given, graph = operands(QKV_OF_TWO_STREAMS), torch.cuda.CUDAGraph()
    linears_op.linears(*given)
    with mock.patch.object(linears_op, "_one_layer", None), torch.cuda.graph(graph):
        outs = linears_op.linears(*given)
    for x in given[0] + given[1]:
        x.copy_(x.flip(0))
    graph.replay()
    assert_exact(outs, *given)


@GPU
@pytest.mark.parametrize("change", ["many rows", "no rows", "unaligned", "transposed"])
def test_what_the_kernel_does_not_take_goes_to_torch(change):
    xs, *others = operands(QKV_OF_TWO_STREAMS)
    xs[0] = {
        "many rows": xs[0].repeat(3, 1),
        "no rows": xs[0][:0],
        "unaligned": F.pad(xs[0], (1, 7))[:, 1:-7],
        "transposed": xs[0].T.contiguous().T,
    }[change]
    with mock.patch.object(linears_op, "_host", None):
        outs = linears_op.linears(xs, *others)
    assert all(out.equal(x @ weight) for out, x, weight in zip(outs, xs, others[0], strict=True))


@GPU
@pytest.mark.parametrize("fault", ["gives wrong results", "doesn't run"])
def test_a_kernel_that_fails_its_probe_is_not_used(fault, caplog):
    real = linears_op._host().linears

    def faulty(*arguments):
        if fault == "doesn't run":
            raise TypeError("Gluon has changed")
        outs = real(*arguments)
        outs[0][-1, -1] += 1
        return outs

    given = operands(QKV_OF_TWO_STREAMS)
    linears_op._passes_probe.cache_clear()
    with mock.patch.object(linears_op._host(), "linears", faulty):
        outs = linears_op.linears(*given)
    linears_op._passes_probe.cache_clear()
    assert fault in caplog.text
    assert all(out.equal(x @ weight) for out, x, weight in zip(outs, *given[:2], strict=True))
