"""Linear layers are grouped where they are independent, and a block stays right."""

import contextlib
import math
from unittest import mock

import diffusers
import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig
from torch.fx.experimental.proxy_tensor import make_fx

import ringlet
from ringlet import ContextParallelConfig as Config
from ringlet.compiler import _compiled, fx_nodes, grouped_linears, linears_op
from ringlet.compiler.fx_nodes import aten
from ringlet.diffusers.models import _REWRITES
from tests.compiler.test_any_size import WHERE_THERE_IS_A_GPU
from tests.support import oracle
from tests.support.cases import GPU, noise
from tests.support.flux import step_input
from tests.support.fusions import noting_fusions, one_block_of_each
from tests.support.sparse_models import step

pytest.importorskip("triton")


@contextlib.contextmanager
def noting_groups(at_any_size=True):
    """A list that gains the number of parts in each group."""
    seen, replace = [], grouped_linears._replace

    def noting(parts):
        seen.append(len(parts))
        replace(parts)

    with contextlib.ExitStack() as patches:
        patches.enter_context(torch._inductor.config.patch(force_disable_caches=True))
        patches.enter_context(mock.patch.multiple(grouped_linears, _replace=noting))
        if at_any_size:
            patches.enter_context(mock.patch.object(linears_op, "time_one_by_one", never))
            eager = {"time_one_by_one": never, "sms_for_kernel": lambda _: 132, "_SUMMING": -99}
            least = {"_LEAST_ROWS": 3, "_LEAST_FEATURES": 64}
            patches.enter_context(mock.patch.multiple(grouped_linears, **eager, **least))
        yield seen


def never(*_):
    return math.inf


def groups_in(function, *given):
    graph = make_fx(function, tracing_mode="fake")(*given)
    with noting_groups() as seen, mock.patch.object(fx_nodes, "suits_gpu_kernels", torch.is_tensor):
        grouped_linears.group_linears(graph.graph.output_node())
    graph.graph.lint()
    graph.recompile()
    copies = [x.clone() for x in given]
    torch.testing.assert_close(graph(*given), function(*copies))
    return seen


def chains(x, y, w):
    """The second chain's layers move up beside the first's, with the work between them."""
    return [F.linear(F.linear(z.sin(), w).cos(), w, w[0]) for z in (x, y)]


def seven(x, y, w):
    return [F.linear(x + n, w) for n in range(7)]


def after_another_op(x, y, w):
    """Like attention, that op isn't moved."""
    first = F.linear(x, w)
    return F.linear(torch.ops.ringlet.linear_gelu(w[0], y, w), w), F.linear(first, w)


def written_between(x, y, w):
    first = F.linear(x, w)
    w.mul_(2)
    return first, F.linear(y, w)


def too_few_or_too_many(x, y, w):
    return F.linear(x[:1], w), F.linear(x.repeat(200, 1), w), F.linear(x, w[:8]), x @ w


@pytest.mark.parametrize(
    ("function", "groups"),
    [
        (chains, [2, 2]),
        (seven, [6, 1]),
        (after_another_op, [1, 2]),
        (written_between, [1, 1]),
        (too_few_or_too_many, []),
    ],
)
def test_which_layers_are_grouped(function, groups):
    assert groups_in(function, noise(8, 64), noise(5, 64, seed=1), noise(64, 64) / 8) == groups


def test_a_random_input_stays_in_its_place():
    def noisy(x, w):
        return F.linear(x, w), torch.rand_like(x), F.linear(torch.rand_like(x), w)

    graph = make_fx(noisy, tracing_mode="fake")(noise(8, 64), noise(64, 64)).graph
    gemms = graph.find_nodes(op="call_function", target=aten.mm.default)
    assert list(grouped_linears._ready_nodes(gemms)) == gemms[:1]


@pytest.mark.parametrize("device", WHERE_THERE_IS_A_GPU)
def test_gradients_flow_through_a_group(device):
    def gradients(function, dtype):
        given = [noise(n, 128, seed=n).bfloat16() / 8 for n in (8, 5, 128)]
        given = [x.to(device, dtype).requires_grad_() for x in given]
        with torch.enable_grad():
            loss = torch.cat(function(*given)).square().sum()
        return torch.cat(torch.autograd.grad(loss, given))

    exact = gradients(chains, torch.float64)
    eager = oracle.relative_error(gradients(chains, torch.bfloat16), exact)
    with noting_fusions(device), noting_groups() as seen:
        found = gradients(_compiled(chains, False, _REWRITES), torch.bfloat16)
    assert seen and oracle.relative_error(found, exact) < 1.25 * eager


def grouped_flux(device):
    exact, model = (one_block_of_each(device, x) for x in (torch.float64, torch.bfloat16))
    for each in (exact, model):
        each.add_adapter(LoraConfig(r=4, target_modules=["add_q_proj"], init_lora_weights=False))
        with torch.no_grad():
            for name, weight in each.named_parameters():
                if "lora" in name:
                    weight.copy_(noise(*weight.shape) / 16)
    sizes = [(6, 9), (9, 6), (4, 4)]
    expected = [step(exact, step_input(exact, *size)) for size in sizes]

    def errors():
        outputs = [step(model, step_input(model, *size)) for size in sizes]
        return torch.tensor(list(map(oracle.relative_error, outputs, expected)))

    eager = errors()
    ringlet.enable_parallelism(model, Config(1, 2))
    with noting_fusions(device), noting_groups() as seen:
        ringlet.compile(model, dynamic=True)
        assert (errors() < 1.25 * eager).all()
    return seen


@pytest.mark.parametrize("device", WHERE_THERE_IS_A_GPU)
def test_flux_with_a_lora_under_ulysses_at_any_size(ranks, device):
    # q, k and v of two streams; their outputs, halved; two MLPs, the second layers halved. Then the
    # single block's q, k, v and MLP, and its two outputs, of which the longer is halved.
    assert ranks(2, device).run(grouped_flux, device) == [[6, 4, 2, 4, 4, 3]] * 2


@GPU
def test_a_small_picture_at_full_width():
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1).bfloat16()
    given = step_input(model, text=64, image=512, batch=1)
    expected = step(model.double(), {name: x.double() for name, x in given.items()})
    eager = oracle.relative_error(step(model.bfloat16(), given), expected)
    ringlet.set_attention_backend(model, "auto")
    with noting_fusions("cuda"), noting_groups(at_any_size=False) as seen:
        ringlet.compile(model)
        outputs = [step(model, given) for _ in range(3)]  # The last is a replay.
    assert seen[0] == 6 and len(seen) >= 5
    assert outputs[0].equal(outputs[2])
    assert oracle.relative_error(outputs[2], expected) < 1.25 * eager
