"""An additive mask on the Hopper kernels, with its gradient."""

import math

import pytest
import torch

import ringlet
from tests.support import oracle
from tests.support.cases import GPU, ON_HOPPER, Case, each_option, noise
from tests.support.threads import simulate

pytestmark = [GPU, pytest.mark.usefixtures("poisoned")]
SHAPE = {"queries": 333, "keys": 525, "batch": 2, "heads": 4, "kv_heads": 2}


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize(
    "shape", [(2, 4, 333, 525), (1, 1, 333, 525), (2, 1, 1, 525), (1, 4, 1, 525)], ids=str
)
def test_each_shape_of_bias(shape, size):
    bias = noise(*shape)
    options = {"mask": bias.masked_fill(bias < -1.5, -math.inf)}
    Case(**SHAPE, size=size, options=options, **ON_HOPPER).check()


@pytest.mark.parametrize("rows", [1, 777])
@pytest.mark.parametrize("degrees", [(1, 1), (3, 1)], ids=str)
def test_with_every_other_option(rows, degrees):
    """A ring's blocks start where neither TMA's alignment nor dropout's patches do."""
    fields = each_option(777)["everything"]
    fields["options"]["mask"] = noise(4, rows, 777)
    case = Case(**fields, size=128, order="zigzag", **ON_HOPPER)
    case.check(simulate(case.run, *degrees))


def test_fp16():
    options = {"mask": noise(4, 333, 525), "causal": True}
    Case(**SHAPE, size=128, options=options, **ON_HOPPER | {"dtype": torch.float16}).check()


def hard_biases():
    lowest, late = torch.finfo(torch.bfloat16).min, torch.arange(512) >= 300
    rows = noise(256, 512)
    rows[3], rows[4], rows[5, :400] = -math.inf, lowest, lowest
    return {
        "padding at the lowest number": torch.where(late, 0, lowest)[None],
        "padding at -10000": torch.where(late, 0, -1e4)[None],
        "hidden and absorbed rows": rows,
        "one value for each query": noise(256, 1),
        "expanded": noise(1, 512).expand(256, 512),
        "transposed": noise(512, 256).T,
    }


@pytest.mark.parametrize("name", hard_biases())
def test_hard_biases_and_deterministic_gradients(name):
    bias = hard_biases()[name].to("cuda", torch.bfloat16)
    bias = bias[:1].expand(256, 512) if name == "expanded" else bias
    given = [
        noise(1, n, 2, 128, seed=n + i).cuda().bfloat16() for i, n in enumerate((256, 512, 512))
    ]

    def results(attend, dtype, **options):
        qkv = [x.to(dtype).requires_grad_() for x in given]
        out, lse = attend(*qkv, mask=bias, **options)
        # A row that the bias absorbs has an LSE too coarse to recompute its weights from.
        dout = noise(*out.shape).to(out) * (lse > -1e30).transpose(1, 2)[..., None]
        return [out, *torch.autograd.grad(out, qkv, dout)], lse

    exact, exact_lse = results(oracle.attention, torch.float64)
    plain, _ = results(oracle.attention, torch.bfloat16)
    options = {"backend": "hopper", "deterministic": True, "return_lse": True}
    found, lse = results(ringlet.attention, torch.bfloat16, **options)
    torch.testing.assert_close(lse.double(), exact_lse, rtol=1e-5, atol=1e-5)
    for each in zip(found, exact, plain, strict=True):
        oracle.assert_accurate(*each)


def test_a_bias_that_it_cannot_add_goes_to_another_backend():
    for size, dtype, words in (
        (64, torch.float32, "q's dtype"),
        (256, torch.bfloat16, "up to 128"),
    ):
        q, bias = noise(1, 70, 1, size).cuda().bfloat16(), noise(70, 70).to("cuda", dtype)
        explained = ringlet.explain(q, q, q, mask=bias)
        assert explained.backend == "triton" and words in explained.passed_over["hopper"]
