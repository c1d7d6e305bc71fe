"""One transformer: its options, what is refused, and what is left alone."""

import pytest
import torch
from diffusers.models.transformers.transformer_flux import FluxAttnProcessor

import ringlet
from ringlet.cli.bench.models import Steps
from ringlet.diffusers import ContextParallelConfig as Config
from tests.support import oracle, unplanned
from tests.support.cases import GPU, noise
from tests.support.flux import step_input, transformer


def extras(kind):
    padding = torch.ones(2, 22, dtype=torch.bool)
    padding[0, 2:7] = False
    return {
        "plain": {},
        "padding": {"joint_attention_kwargs": {"attention_mask": padding[:, None, None]}},
        "dense mask": {"joint_attention_kwargs": {"attention_mask": noise(2, 1, 22, 22)}},
        "controlnet": {
            "controlnet_block_samples": [noise(2, 15, 192)],
            "controlnet_single_block_samples": [noise(2, 15, 192, seed=1)],
        },
    }[kind]


def train_step(kind, config=None):
    model = transformer()
    if config:
        ringlet.enable_parallelism(model, config)
    model.enable_gradient_checkpointing()
    out = model(**step_input(model), **extras(kind)).sample
    out.square().mean().backward()
    return out.detach(), torch.cat(
        [p.grad.flatten() for p in model.parameters() if p.grad is not None]
    )


@pytest.mark.parametrize("kind", ["plain", "padding", "dense mask", "controlnet"])
def test_output_and_averaged_gradients_match(ranks, kind):
    out, gradients = train_step(kind)
    outs, shares = zip(*ranks(4).run(train_step, kind, Config(2, 2)), strict=True)
    torch.testing.assert_close(outs, (out,) * 4, rtol=0, atol=1e-5)
    assert oracle.relative_error(sum(shares) / 4, gradients) < 1e-5


@torch.no_grad()
def quantize_and_then_stop(config):
    model = transformer()
    outs = [model(**step_input(model)).sample]
    ringlet.set_attention_backend(model, "auto", quantize=True)
    ringlet.enable_parallelism(model, config)
    outs.append(model(**step_input(model)).sample)
    ringlet.set_attention_backend(model, "auto")
    return *outs, model(**step_input(model)).sample


def test_quantize_is_a_setting_of_one_model(ranks):
    stock, quantized, exact = ranks(4).run(quantize_and_then_stop, Config(2, 2))[0]
    assert (
        oracle.relative_error(exact, stock) < 1e-5 < oracle.relative_error(quantized, stock) < 0.01
    )


@torch.no_grad()
def compile_and_then_disable(config):
    model = transformer()
    inputs = [step_input(model, image=tokens) for tokens in (15, 24)]
    stock = [model(**given).sample for given in inputs]
    ringlet.enable_parallelism(model, config)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    parallel = [compiled(**given, return_dict=False)[0] for given in inputs]
    ringlet.disable_parallelism(compiled)
    return stock, parallel, model(**inputs[0]).sample


def test_it_compiles_whole_and_can_be_switched_off(ranks):
    for stock, parallel, afterwards in ranks(2).run(compile_and_then_disable, Config(1, 2)):
        torch.testing.assert_close(parallel, stock, rtol=0, atol=1e-5)
        assert afterwards.equal(stock[0])


@torch.no_grad()
def compile_beside_a_sparse_model():
    """That one makes the class's call ours, so the hooks are traced with the forward."""
    model, sparse = transformer(), transformer()
    del model.transformer_blocks[1:], model.single_transformer_blocks[:]
    stock = model(**step_input(model)).sample
    ringlet.set_attention_backend(sparse, "auto", sparsity=0.5)
    ringlet.enable_parallelism(model, Config(1, 2))
    model.register_forward_pre_hook(lambda *_: None)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    found = compiled(**step_input(model), return_dict=False)[0]
    ringlet.set_attention_backend(sparse, "auto")
    torch.testing.assert_close(found, stock, rtol=0, atol=1e-5)


def test_it_compiles_whole_with_its_reordered_hooks(ranks):
    ranks(2).run(compile_beside_a_sparse_model)


def test_one_models_backend_does_not_reach_another():
    first, second = transformer(), transformer()
    before = second(**step_input(second)).sample
    first.set_attention_backend("hopper")
    with pytest.raises(ringlet.UnsupportedError, match="hopper"):
        first(**step_input(first))
    assert second(**step_input(second)).sample.equal(before)


class OwnProcessor(FluxAttnProcessor):
    pass


@pytest.mark.parametrize(
    ("prepare", "config", "error", "message"),
    [
        (lambda m: m.set_attn_processor(OwnProcessor()), Config(), NotImplementedError, "OwnProc"),
        (lambda m: None, Config(2), ValueError, "needs a process group"),
        (lambda m: None, {"ring_degree": 2}, TypeError, "config is a builtins.dict"),
    ],
)
def test_a_refusal_leaves_the_model_as_it_was(prepare, config, error, message):
    model = transformer()
    prepare(model)
    with pytest.raises(error, match=message):
        ringlet.enable_parallelism(model, config)
    assert not model._forward_pre_hooks
    for processor in model.attn_processors.values():
        assert processor._attention_backend is processor._parallel_config is None


def test_a_processor_put_in_later_is_refused_too():
    model = transformer()
    ringlet.enable_parallelism(model, Config())
    model.set_attn_processor(OwnProcessor())
    with pytest.raises(ringlet.UnsupportedError, match="OwnProcessor"):
        model(**step_input(model))


def test_plan_for_refuses_a_model_without_a_plan_by_name():
    with pytest.raises(ringlet.UnsupportedError, match=r"UNet2DConditionModel.* no plan"):
        ringlet.diffusers.plan_for(unplanned.build("sd"))


@GPU
@torch.no_grad()
def test_full_size_flux_eager_compiled_and_captured():
    model = Steps("flux-1024", torch.device("cuda"), torch.bfloat16, None).model
    given = step_input(model, text=512, image=4096, batch=1) | {"return_dict": False}
    [stock] = model(**given)
    ringlet.enable_parallelism(model, Config())
    ringlet.set_attention_backend(model, "hopper")
    [eager] = model(**given)
    # The whole model is traced as one graph. Inductor would take minutes, so it gets the blocks.
    assert torch.compile(model, fullgraph=True, backend="eager")(**given)[0].equal(eager)
    model.compile_repeated_blocks(fullgraph=True)
    [compiled] = model(**given)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        [replayed] = model(**given)
    for out in (eager, compiled):
        error = oracle.relative_error(out, stock.double())
        print(f"difference from diffusers' own attention: {error:.4f}")
        assert error < 0.04
    given["hidden_states"].neg_()
    graph.replay()
    assert replayed.equal(model(**given)[0]) and not replayed.equal(compiled)
