"""What `ringlet.compile` does beyond torch's compiler changes no result."""

from unittest import mock

import peft
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import ringlet
from ringlet import ContextParallelConfig as Config
from ringlet.compiling import _compiled
from ringlet.compiling.abreast import GroupProducts
from tests.support.cases import GPU, noise
from tests.support.flux import step_input, transformer


def branches(x, text, w, bias):
    q = torch.addmm(bias, x, w[0]).sin()
    k, v, early = (x * 2) @ w[1].T, x @ w[2], torch.addmm(bias, text, w[3])
    out = (q * k + v) @ w[4]
    return out @ w[5], early.cos() @ w[6], text @ w[7]


@pytest.mark.parametrize("text", [0, 3])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=GPU)])
def test_only_independent_products_are_grouped(device, text):
    shapes = (5, 8), (text, 8), (8, 8, 8), (8,)
    given = [noise(*shape, seed=n).to(device) for n, shape in enumerate(shapes)]
    traced = make_fx(branches)(*given)
    GroupProducts()(traced.graph)
    traced.graph.lint(), traced.recompile()
    groups = traced.graph.find_nodes(op="call_function", target=torch.ops.ringlet.products.default)
    assert [len(node.args[0]) for node in groups] == [5, 2]
    torch.testing.assert_close(traced(*given), branches(*given), rtol=0, atol=0)


def double_temb(block, args, kwargs):
    return args, kwargs | {"temb": kwargs["temb"] * 2}


CHANGES = {
    "plain": lambda model: None,
    "lora": lambda model: model.add_adapter(
        peft.LoraConfig(target_modules=["norm1.linear"], init_lora_weights=False)
    ),
    "hook": lambda model: model.single_transformer_blocks[0].register_forward_pre_hook(
        double_temb, with_kwargs=True
    ),
    "offload": lambda model: model.enable_group_offload(model.device, num_blocks_per_group=1),
}


@torch.no_grad()
def count_modulations(config, change):
    model, calls = transformer(), []
    torch.manual_seed(1)
    CHANGES[change](model)
    expected = model(**step_input(model)).sample
    ringlet.enable_parallelism(model, config)
    modules = list(model.modules())
    for name, module in model.named_modules():
        if "blocks" in name and name.endswith(".linear"):
            module.register_forward_hook(lambda *_: calls.append(1))
    _compiled.cache_clear()
    with mock.patch("torch.compile", lambda forward, **_: forward):
        ringlet.compile(model)
    _compiled.cache_clear()
    torch.testing.assert_close(model(**step_input(model)).sample, expected)
    assert list(model.modules()) == modules
    return len(calls)


@pytest.mark.parametrize(
    ("change", "calls"),
    [("plain", [2, 2, 1, 1]), ("lora", [2, 2, 1, 1]), ("hook", [3, 3, 2, 2]), ("offload", [6] * 4)],
)
def test_ranks_share_the_modulation_where_they_can(ranks, change, calls):
    assert ranks(4).run(count_modulations, Config(2, 2), change) == calls
