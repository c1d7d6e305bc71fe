"""`ringlet.compile`: it gives what the model would, whatever changes between calls."""

import copy
import functools
import os
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import ringlet
from ringlet import ContextParallelConfig as Config
from ringlet.compiler import _compiled, cuda_graphs
from ringlet.compiler.snapshot import Snapshot
from tests.support import oracle
from tests.support.cases import GPU
from tests.support.decoders import batch, decoder
from tests.support.flux import draw, step_input, tiny_pipeline, transformer
from tests.support.watching import watching_attention


@pytest.fixture
def traced_only(monkeypatch):
    """Inductor takes long, and would round otherwise than the model that is compared."""
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
    _compiled.cache_clear()
    with torch.no_grad():
        yield
    _compiled.cache_clear()
    torch._dynamo.reset()


def add_lora(model):
    torch.manual_seed(1)
    model.add_adapter(peft.LoraConfig(target_modules=["to_v"], init_lora_weights=False))


def replace_weight(model):
    model.proj_out.weight = torch.nn.Parameter(model.proj_out.weight * 2)


def move_weight(model):
    model.proj_out.weight.data = model.proj_out.weight * 0.25


CHANGES = [
    add_lora,
    lambda model: model.set_adapters("default", 3.0),
    lambda model: model.disable_lora(),
    replace_weight,
    move_weight,
    lambda model: setattr(model.norm_out.norm, "eps", 5.0),
    lambda model: ringlet.set_attention_backend(model, "reference"),
    lambda model: model.proj_out.register_forward_hook(lambda _, __, out: out + 1),
]


@torch.no_grad()
def test_a_snapshot_sees_every_change_but_that_of_a_weights_values():
    model = transformer()
    for change in CHANGES:
        snapshot = Snapshot(model)
        model.proj_out.weight.neg_()
        model(**step_input(model))
        assert snapshot.is_current()
        change(model)
        assert not snapshot.is_current()


def test_without_a_gpu_it_compiles_and_says_once_why_there_is_no_graph(traced_only, caplog):
    model = transformer()
    expected = model(**step_input(model)).sample
    ringlet.compile(model)
    twin = copy.deepcopy(model)
    twin.transformer_blocks[0].ff.net[2].weight.neg_()
    for _ in range(2):
        assert model(**step_input(model)).sample.equal(expected)
    assert not twin(**step_input(twin)).sample.equal(expected)  # It runs its own weights.
    assert caplog.text.count("without a CUDA graph: not all of its input is on a GPU") == 1


def test_what_a_graph_would_skip_is_noticed_on_each_call(traced_only, caplog):
    model = transformer()
    ringlet.compile(model)
    with torch.compiler.set_stance("force_eager"):
        with mock.patch.object(F, "scaled_dot_product_attention", lambda query, **_: query):
            model(**step_input(model))
        with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
            model(**step_input(model))
    assert "watches torch's attention" in caplog.text and "a hook for all modules" in caplog.text


@torch.no_grad()
@mock.patch.dict(os.environ, NCCL_GRAPH_REGISTER="0")
def snapshot_outlasts_forwards():
    found = []
    for model, given in [
        (x := transformer(), step_input(x)),
        (decoder("llama"), batch("plain")[0]),
    ]:
        ringlet.enable_parallelism(model, Config(1, 2))
        model(**given)
        snapshot = Snapshot(model)
        model(**given)
        found.append((snapshot.is_current(), cuda_graphs._why_not_this_model(model)))
    return found


def test_ringlets_own_hooks_and_checks_do_not_rule_out_a_graph(ranks):
    assert ranks(2).run(snapshot_outlasts_forwards) == [[(True, None)] * 2] * 2


def reasons_for_no_graph():
    model = transformer()
    with mock.patch("torch.cuda.memory_snapshot", return_value=[{"is_expandable": True}]):
        reasons = [cuda_graphs._why_not_this_model(model)]
        ringlet.enable_parallelism(model, Config(1, 2))
        for value in ("1", "0"):
            with mock.patch.dict(os.environ, NCCL_GRAPH_REGISTER=value):
                reasons.append(cuda_graphs._why_not_this_model(model))
    return reasons


def test_collectives_are_not_captured_while_nccl_would_register_expandable_segments(ranks):
    for alone, registering, as_advised in ranks(2).run(reasons_for_no_graph):
        assert alone is None and as_advised is None and "NCCL_GRAPH_REGISTER=0" in registering


def on_gpu():
    model = transformer().cuda().bfloat16()
    ringlet.set_attention_backend(model, "hopper")
    return model


@GPU
def test_a_graph_follows_inputs_weights_and_adapters(traced_only, caplog):
    model, eager = on_gpu(), on_gpu()
    ringlet.compile(model)
    for change in [lambda model: model.proj_out.weight.neg_(), *CHANGES]:
        change(model), change(eager)
        inputs = [step_input(model, image=(15, 24)[n % 2]) for n in range(8)]
        inputs = [x | {"timestep": x["timestep"] * n / 4} for n, x in enumerate(inputs)]
        outputs = [model(**given).sample for given in inputs[:6]]
        with watching_attention() as plans:
            outputs += [model(**given).sample for given in inputs[6:]]
        assert bool(plans) == (change is CHANGES[-1])  # Only a hook keeps it from replaying.
        torch.testing.assert_close(outputs, [eager(**x).sample for x in inputs], rtol=0, atol=0)
        model.proj_out.bias.add_(1), eager.proj_out.bias.add_(1)
        assert model(**inputs[0]).sample.equal(eager(**inputs[0]).sample)
    assert caplog.text.count("captures again") == caplog.text.count("proj_out has a hook") == 1


class Reading(torch.nn.Module):
    def forward(self, x):
        return x * x.max().item()


@GPU
def test_a_host_read_falls_back_and_leaves_the_gpu_usable(traced_only, caplog):
    model, eager = on_gpu(), on_gpu()
    for each in (model, eager):
        each.proj_out = Reading()
    ringlet.compile(model)
    for image in (15, 15, 15, 24):
        given = step_input(model, image=image)
        assert model(**given).sample.equal(eager(**given).sample)
    assert caplog.text.count("it can't be captured") == 1
    assert torch.randn(3, device="cuda").isfinite().all()


@GPU
def test_the_cache_of_graphs_is_bounded(traced_only):
    model, held = on_gpu(), []
    ringlet.compile(model)
    for scale in range(20):  # Each is another signature, for the same blocks.
        for _ in range(2):
            model(**step_input(model), controlnet_blocks_repeat=scale)
        held.append(torch.cuda.memory_allocated())
    assert max(held[10:]) <= max(held[:10])


@GPU
def test_a_steady_step_never_waits_for_the_device(traced_only):
    model = on_gpu()
    ringlet.compile(model)
    given = step_input(model)
    model(**given), model(**given)
    with torch.profiler.profile() as profile, torch.profiler.record_function("step"):
        model(**given)
    [step] = [x for x in profile.events() if x.name == "step" and x.device_type.name == "CPU"]
    calls = [x.name for x in profile.events() if x.time_range.start < step.time_range.end]
    assert any("GraphLaunch" in name for name in calls)
    assert not [name for name in calls if "Synchronize" in name or "DtoH" in name]


@GPU
def test_a_decoders_cache_is_not_shared_between_calls(traced_only, caplog):
    model, ids = decoder("llama", "ringlet").cuda(), batch("plain")[0]["input_ids"].cuda()
    expected = model(ids).logits
    ringlet.compile(model)
    outputs = [model(ids, use_cache=cache) for cache in (True, False) for _ in range(3)]
    assert outputs[1].past_key_values is not outputs[2].past_key_values
    assert all(output.logits.equal(expected) for output in outputs)
    assert caplog.text.count("it returns a DynamicCache") == 1


def two_hundred_steps(config):
    pipeline, sizes = tiny_pipeline().to("cuda", torch.bfloat16), [(32, 32), (24, 40)]
    del (
        pipeline.transformer.transformer_blocks[1],
        pipeline.transformer.single_transformer_blocks[1],
    )
    ringlet.enable_parallelism(pipeline, config)
    eager = [draw(pipeline, *size, steps=5) for size in sizes]
    ringlet.compile(pipeline)
    images, held = [], []
    for call in range(40):
        with watching_attention() as plans:
            images.append(draw(pipeline, *sizes[call % 2], steps=5))
        assert call < 2 or not plans
        held.append(torch.cuda.memory_allocated())
    assert all(image.equal(images[call % 2]) for call, image in enumerate(images))
    assert max(held[4:]) <= max(held[:4])
    dist.destroy_process_group()  # It would wait for ever, if the graphs were still there.
    return max(map(oracle.relative_error, images, [x.double() for x in eager]))


@GPU
@pytest.mark.parametrize(
    "config",
    [Config(2), Config(4), Config(2, 1, "allgather"), Config(1, 2), Config(1, 4), Config(2, 2)],
    ids=["ring2", "ring4", "allgather2", "ulysses2", "ulysses4", "unified"],
)
def test_a_compiled_pipeline_over_nccl(ranks, config):
    pool = ranks(config.ring_degree * config.ulysses_degree, "cuda")
    errors = pool.run(two_hundred_steps, config)
    pool.close()
    assert max(errors) < 2 * torch.finfo(torch.bfloat16).eps
