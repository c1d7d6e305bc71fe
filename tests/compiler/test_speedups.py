"""What `ringlet.compile` does beyond torch's compiler changes no result."""

from unittest import mock

import accelerate
import peft
import pytest
import torch
import torch.nn.functional as F

import ringlet
from ringlet import ContextParallelConfig as Config
from ringlet.compiler import _compiled
from ringlet.compiler.inductor_pass import InductorPass
from ringlet.compiler.rewrites import REWRITES
from tests.support.cases import noise
from tests.support.flux import step_input, transformer


@torch.no_grad()
def rewritten_layer():
    sharding, targets = ringlet.Sharding(Config(1, 2), 9), []
    x, weights, biases = noise(2, 9, 16), noise(4, 16, 16, seed=1) / 4, noise(4, 16, seed=2)

    def layer(x, sharding):
        q, k, v = (F.linear(x, weights[n], biases[n]).unflatten(2, (2, 8)) for n in range(3))
        out = ringlet.attention(q.sin(), k.cos(), v, sharding=sharding)
        return F.linear(out.flatten(2), weights[3], biases[3])

    def noting(graph):
        InductorPass(REWRITES)(graph)
        targets.extend(str(node.target) for node in graph.nodes)

    compiled = torch.compile(layer, options={"post_grad_custom_post_pass": noting}, dynamic=False)
    out = sharding.gather(compiled(sharding.split(x, 1), sharding), 1)
    torch.testing.assert_close(out, layer(x, None))
    return [
        targets.count(f"{x}.default") for x in ("aten.mm", "aten.addmm", "ringlet.cat_in_parts")
    ]


def test_a_bias_moves_only_into_a_kernel_that_runs_anyway(ranks):
    assert ranks(2).run(rewritten_layer) == [[3, 1, 1]] * 2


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
    "offload": lambda model: accelerate.cpu_offload(model, model.device),
}


@torch.no_grad()
def count_modulations(config, change):
    model, calls = transformer(), []
    given = step_input(model)
    torch.manual_seed(1)
    CHANGES[change](model)
    expected = model(**given).sample
    ringlet.enable_parallelism(model, config)
    modules = list(model.modules())
    for name, module in model.named_modules():
        if "blocks" in name and name.endswith(".linear"):
            module.register_forward_hook(lambda *_: calls.append(1))
    _compiled.cache_clear()
    with mock.patch("torch.compile", lambda forward, **_: forward):
        ringlet.compile(model)
    _compiled.cache_clear()
    torch.testing.assert_close(model(**given).sample, expected)
    assert list(model.modules()) == modules
    return len(calls)


@pytest.mark.parametrize(
    ("change", "calls"),
    [("plain", [2, 2, 1, 1]), ("lora", [2, 2, 1, 1]), ("hook", [3, 3, 2, 2]), ("offload", [6] * 4)],
)
def test_ranks_share_the_modulation_where_they_can(ranks, change, calls):
    assert ranks(4).run(count_modulations, Config(2, 2), change) == calls
