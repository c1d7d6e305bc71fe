"""`shard_weights` on real ranks, against the untouched model in one process."""

import contextlib
import copy
import dataclasses
import functools
import inspect
import logging
import pickle
import weakref
from unittest import mock

import diffusers
import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from diffusers.hooks import apply_group_offloading
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, init_device_mesh

import ringlet
from benchmarks import sharded_weights as benchmark
from ringlet.diffusers import sharded_weights
from ringlet.parallel.mesh import flat_mesh_for
from tests.support.cases import noise
from tests.support.denoisers import build, input_for
from tests.support.flux import draw, tiny_pipeline
from tests.support.wan import film, tiny_wan

WAN, FLUX = "WanTransformer3DModel", "FluxTransformer2DModel"
ONLY_WEIGHTS = ringlet.ParallelConfig(shard_weights=True)
close = functools.partial(torch.testing.assert_close, rtol=1e-5, atol=1e-5)


def config(ring=1, cfg=1):
    ulysses = dist.get_world_size() // ring // cfg
    inner = ringlet.ContextParallelConfig(ring_degree=ring, ulysses_degree=ulysses)
    return ringlet.ParallelConfig(inner, cfg_degree=cfg, shard_weights=True)


def sharded(model):
    """A copy, for models that are passed only as a part of a pipeline."""
    model = copy.deepcopy(model)
    sharded_weights.shard(model, flat_mesh_for(ONLY_WEIGHTS))
    return model


def pair(name, **degrees):
    model = build(name)
    ringlet.enable_parallelism(model, config(**degrees))
    return model, build(name)


def run(model, name=WAN):
    with torch.no_grad():
        return model(**input_for(name))[0]


def share_held(model):
    """By storage, so that padding counts, and so does a view of a whole weight."""
    held = [x._local_tensor if isinstance(x, DTensor) else x for x in model.parameters()]
    return sum(x.untyped_storage().nbytes() for x in held) / sum(
        x.numel() * x.itemsize for x in model.parameters()
    )


def is_all_sharded(model):
    return all(isinstance(x, DTensor) for x in model.parameters())


@contextlib.contextmanager
def gathers():
    """The number of values in each of FSDP's gathers, which are the asynchronous ones."""
    from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather

    sizes, stock = [], DefaultAllGather.__call__

    def count(self, output_tensor, *args, **kwargs):
        sizes.append(output_tensor.numel())
        return stock(self, output_tensor, *args, **kwargs)

    with mock.patch.object(DefaultAllGather, "__call__", count):
        yield sizes


def state_of(model):
    tables = [
        (type(x), *vars(x), *x._forward_pre_hooks, *x._forward_hooks) for x in model.modules()
    ]
    return tables, [(name, type(x), x.requires_grad) for name, x in model.named_parameters()]


def pipelines():
    pipe, ring = tiny_wan(), 2 if dist.get_world_size() == 4 else 1
    models = pipe.transformer, pipe.transformer_2, pipe.text_encoder
    expected, text = film(pipe), pipe.encode_prompt("a cat", "dog", max_sequence_length=9)
    before = [(state_of(x), copy.deepcopy(x.state_dict())) for x in models]
    ringlet.enable_parallelism(pipe, config(ring))
    assert (pipe.device, pipe.dtype) == (pipe._execution_device, torch.float32)
    close(pipe.encode_prompt("a cat", "dog", max_sequence_length=9), text)
    with torch.inference_mode():
        close(film(pipe), expected)
    assert all(map(is_all_sharded, models))

    shards = list(pipe.transformer.parameters())
    ringlet.enable_parallelism(pipe, config())
    assert all(x is y for x, y in zip(shards, pipe.transformer.parameters(), strict=True))
    assert ringlet.verify(pipe.transformer, **input_for(WAN))

    ringlet.disable_parallelism(pipe)
    for model, (state, weights) in zip(models, before, strict=True):
        assert state_of(model) == state
        close(model.state_dict(), weights, rtol=0, atol=0)
    assert pipe.text_encoder.shared.weight is pipe.text_encoder.encoder.embed_tokens.weight


@pytest.mark.parametrize("size", [2, 3, 4])
def test_a_pipeline_matches_and_is_restored(ranks, size):
    ranks(size).run(pipelines)


def memory():
    torch.manual_seed(0)
    model = build(WAN)
    model = type(model).from_config(dict(model.config) | {"num_layers": 12}).eval()
    expected, whole = run(model), weakref.ref(model.blocks[0].attn1.to_q.weight)
    block, total = (sum(x.numel() for x in y.parameters()) for y in (model.blocks[0], model))
    ringlet.enable_parallelism(model, config())
    assert whole() is None

    def count_whole_weights(*_):
        weights.update(x for x in model.parameters() if not isinstance(x, DTensor))
        counts.append(sum(x.untyped_storage().nbytes() // 4 for x in weights))
        started.append(len(sizes))

    weights, counts, started = set(), [], []
    close(run(model), expected)
    for each in model.blocks:
        each.register_forward_hook(count_whole_weights)
    with gathers() as sizes:
        close(run(model), expected)
    assert share_held(model) <= 0.3
    assert not any(x.untyped_storage().nbytes() for x in weights)
    assert total - 11 * block <= max(counts) < total - 10.5 * block  # the root, and one block
    assert started == [*range(3, 14), 13]  # The next block was on its way, and each came once.

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "ulysses"))
    inner = ringlet.ContextParallelConfig(ulysses_degree=2, mesh=mesh)
    ringlet.enable_parallelism(model, ringlet.ParallelConfig(inner, shard_weights=True))
    close(run(model), expected)
    assert 0.5 <= share_held(model) < 0.55


def test_a_rank_of_four_holds_its_share_and_one_block(ranks):
    ranks(4).run(memory)


def encoders():
    size = {"vocab_size": 41, "hidden_size": 16, "intermediate_size": 23, "num_hidden_layers": 2}
    size |= {"num_attention_heads": 2, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    decoder = size | {"num_key_value_heads": 1, "head_dim": 8}
    t5 = {"vocab_size": 41, "d_model": 16, "d_kv": 5, "d_ff": 23, "num_layers": 2, "num_heads": 2}
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}
    tower = {"depth": 1, "hidden_size": 16, "intermediate_size": 9, "num_heads": 2}
    configs = {
        "T5EncoderModel": t5,
        "UMT5EncoderModel": t5,
        "CLIPTextModelWithProjection": size,
        "Gemma2Model": decoder,
        "LlamaModel": decoder,
        "Qwen3ForCausalLM": decoder | {"tie_word_embeddings": True},
        "Qwen2_5_VLForConditionalGeneration": {
            "text_config": decoder | {"rope_parameters": rope},
            "vision_config": tower | {"out_hidden_size": 16, "patch_size": 2},
        },
    }
    torch.manual_seed(0)
    kinds = {name: getattr(transformers, name) for name in configs}
    return {name: x(x.config_class(**configs[name])).eval() for name, x in kinds.items()}


@torch.no_grad()
def text_encoders():
    ids = torch.arange(3, 10)[None] + dist.get_rank()  # Ranks may have different prompts.
    plain = encoders()
    ours = {name: sharded(model) for name, model in plain.items()}
    for name, model in ours.items():
        for _ in range(2):
            close(model(ids)[0], plain[name](ids)[0])
        assert is_all_sharded(model), name

    def norm_of(clip):
        return getattr(clip, "text_model", clip).final_layer_norm

    uses = [
        ("CLIPTextModelWithProjection", lambda x: norm_of(x)(noise(1, 3, 16))),  # for `clip_skip`
        ("LlamaModel", lambda x: x(inputs_embeds=x.get_input_embeddings()(ids))[0]),
        ("LlamaModel", lambda x: x.layers[1].mlp(noise(1, 3, 16))),
        ("Qwen3ForCausalLM", lambda x: x.generate(ids, min_new_tokens=3, max_new_tokens=3)),
        ("Qwen2_5_VLForConditionalGeneration", lambda x: x.model.language_model(ids)[0]),
    ]
    for name, use in uses:
        close(use(ours[name]), use(plain[name]))
        assert is_all_sharded(ours[name])

    t5 = plain["T5EncoderModel"].half()
    for block in t5.encoder.block:
        block.layer[1].DenseReluDense.wo.float()
    model = sharded(t5)
    close(model(ids)[0], t5(ids)[0], rtol=0, atol=0)
    assert [x.dtype for x in model.parameters()] == [x.dtype for x in t5.parameters()]

    with pytest.raises(ValueError, match=r"disagree on the model whose sharded.*every rank"):
        ours["LlamaModel" if dist.get_rank() else "Gemma2Model"](ids)
    close(ours["LlamaModel"](ids)[0], plain["LlamaModel"](ids)[0])


def test_text_encoders_match_however_they_are_called(ranks):
    ranks(3).run(text_encoders)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.gain = nn.Linear(5, 5), nn.Parameter(torch.tensor(0.5))
        self.table = nn.Parameter(torch.randn(1, 5, dtype=torch.float64))

    def forward(self, x):
        return self.linear(x).tanh() * self.gain + self.table.float()


class Routed(nn.Module):
    """It calls the blocks that it is told to. For -1 it calls a block's layer, and -2 raises."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks, self.out = nn.ModuleList(Block() for _ in range(4)), nn.Linear(5, 2)
        self.blocks[3].linear.bias = self.blocks[0].linear.bias

    def forward(self, route):
        x = noise(3, 5)
        for index in route:
            if index == -2:
                raise KeyError(index)
            x = self.blocks[index](x) if index >= 0 else self.blocks[2].linear(x)
        return nn.functional.linear(x, self.out.weight, self.out.bias)


@torch.no_grad()
def routed(rounds):
    plain = Routed()
    model = sharded(plain)
    for routes in rounds:
        if (route := routes[dist.get_rank()]) is None:
            sharded_weights.stand_by(model)
        elif -2 in route:
            with pytest.raises(KeyError):
                model(route)
        else:
            close(model(route), plain(route), rtol=0, atol=0)
        assert all(isinstance(x, DTensor) for x in model.parameters() if x.dim())


@torch.no_grad()
def out_of_memory():
    from torch.distributed.fsdp._fully_shard import _fsdp_param_group as fsdp

    plain, route = Routed(), [0, 1, 2]
    model = sharded(plain)
    model(route)
    for name in ("foreach_all_gather", "foreach_all_gather_copy_out"):
        for calls in range(4 if dist.get_rank() else 0):
            effects = [mock.DEFAULT] * calls + [torch.OutOfMemoryError] + [mock.DEFAULT] * 9
            fails_once = mock.Mock(wraps=getattr(fsdp, name), side_effect=effects)
            with mock.patch.object(fsdp, name, fails_once), pytest.raises(torch.OutOfMemoryError):
                model(route)
        for _ in range(1 if dist.get_rank() else 5):
            close(model(route), plain(route))


def test_a_gather_that_runs_out_of_memory_on_one_rank_spoils_no_other(ranks):
    ranks(2).run(out_of_memory)


ROUTE = st.none() | st.lists(st.integers(-2, 3), max_size=5)


@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.lists(st.tuples(ROUTE, ROUTE, ROUTE), min_size=2, max_size=3))
def test_ranks_may_call_any_blocks_or_stand_by_or_raise(ranks, rounds):
    ranks(3).run(routed, rounds)


def with_lora(model, name="default", **options):
    torch.manual_seed(len(name))
    options = {"target_modules": ["to_q", "proj_out"], "init_lora_weights": False} | options
    model.add_adapter(peft.LoraConfig(r=2, **options), name)
    return model


def adapters():
    model, plain = (with_lora(build(WAN), use_dora=True) for _ in range(2))
    ringlet.enable_parallelism(model, config())
    later = {"target_modules": ["to_q", "to_v"]}
    for change in (
        lambda x: x,
        lambda x: x.fuse_lora(),
        lambda x: x.unfuse_lora(),
        lambda x: with_lora(x, "later", **later),
        lambda x: x.set_adapters(["later"], [0.5]),
        lambda x: x.fuse_lora(adapter_names=["later"], safe_fusing=True),
        lambda x: x.unload_lora(),
        lambda x: with_lora(x, "dora", use_dora=True),
        lambda x: with_lora(x, "pissa", init_lora_weights="pissa"),
        lambda x: x.unload_lora(),
    ):
        change(model), change(plain)
        close(run(model), run(plain))
    assert is_all_sharded(model)
    assert not torch.allclose(run(plain), run(build(WAN)), atol=1e-2)

    run(model)  # After many changes in a row, ranks compare their weights only now and then.
    with_lora(model, "uneven")
    model.proj_out.lora_A["uneven"].weight.data += dist.get_rank()
    with pytest.raises(ValueError, match="Ranks disagree on lora_A"):
        model.proj_out.merge()
    with pytest.raises(ValueError, match="different weights"):
        run(model)


def test_adapters_come_before_or_after_and_fuse(ranks):
    ranks(3).run(adapters)


def gradients():
    for checkpoints in (False, True):
        models = model, plain = pair(WAN)
        for each in models:
            with_lora(each).requires_grad_(True)
            if checkpoints:
                each.enable_gradient_checkpointing()
            optimizer = torch.optim.SGD(each.parameters(), lr=0.1)
            with torch.inference_mode():
                run(each)
            each(**input_for(WAN))[0].square().mean().backward()
            optimizer.step()
        for x, expected in zip(model.parameters(), plain.parameters(), strict=True):
            close(x.grad.full_tensor() if isinstance(x, DTensor) else x.grad, expected.grad)
        close(run(model), run(plain))

    plain = Routed()
    model, routes = sharded(plain), ([0, 1, 3], [1, 3])
    for each in (model, plain):
        each(routes[0]).sum().backward()
    close(model.blocks[1].table.grad.full_tensor(), plain.blocks[1].table.grad)
    close(model.blocks[1].gain.grad, plain.blocks[1].gain.grad)
    with pytest.raises(ringlet.UnsupportedError, match=r"different blocks.*no_grad"):
        model(routes[dist.get_rank()])
    with torch.no_grad():
        close(model(routes[dist.get_rank()]), plain(routes[dist.get_rank()]))


def test_gradients_are_those_of_one_process(ranks):
    ranks(2).run(gradients)


def moving_and_saving(saved, folder):
    kind = diffusers.FluxTransformer2DModel
    model = kind.from_pretrained(saved, subfolder="transformer", parallel_config=config())
    assert is_all_sharded(model)

    pipe, plain = tiny_pipeline(heads=1), tiny_pipeline(heads=1)
    ringlet.enable_parallelism(pipe, config())
    pipe.save_pretrained(folder := f"{folder}/{dist.get_rank()}")
    assert "variant" in inspect.signature(pipe.transformer.save_pretrained).parameters
    for name in ("transformer", "text_encoder") if dist.get_rank() == 0 else ():
        model = getattr(plain, name)
        close(type(model).from_pretrained(f"{folder}/{name}").state_dict(), model.state_dict())

    torch.manual_seed(0)
    sizes = {"transformer.transformer_blocks.0.attn.to_q": 64}
    [path] = [path for path, _ in plain.text_encoder.named_modules() if path.endswith("q_proj")]
    sizes[f"text_encoder.{path}"] = 32
    lora = {f"{path}.lora_A.weight": torch.randn(2, n) for path, n in sizes.items()}
    lora |= {f"{path}.lora_B.weight": torch.randn(n, 2) / 9 for path, n in sizes.items()}
    for each in (pipe, plain):
        each.load_lora_weights(dict(lora))
        each.fuse_lora(components=["transformer", "text_encoder"])
        assert each.text_encoder.get_submodule(path).merged
        each.unload_lora_weights()
    pipe.enable_model_cpu_offload(device="cpu")
    close(draw(pipe, steps=1), draw(plain, steps=1))

    model, plain = pair(WAN)
    expected = run(model)
    twin = copy.deepcopy(model)
    old = weakref.ref(model.proj_out.weight._local_tensor.untyped_storage())
    with torch.inference_mode():
        model.to(torch.float64)
    assert old() is None
    assert model.dtype == torch.float64
    close(run(model.float()), run(plain))
    model.load_state_dict({name: x * 0 for name, x in model.state_dict().items()})
    assert not run(model).any()
    close(run(twin), expected)
    for each in (twin, plain):
        each.proj_out.weight.data = noise(*each.proj_out.weight.shape) / 9
        each.proj_out.bias.data = each.proj_out.bias.data * 2
        each.proj_out.bias.data += 1
    close(run(twin), run(plain))
    with pytest.raises(ringlet.UnsupportedError, match=r"can't take data.*model\.to"):
        twin.proj_out.bias.data = twin.proj_out.bias.data.double()
    with pytest.raises(pickle.PicklingError, match="disable_parallelism"):
        pickle.dumps(sharded(Routed()))


def test_shards_are_loaded_moved_cast_copied_and_saved(ranks, saved, tmp_path):
    ranks(2).run(moving_and_saving, saved[3], tmp_path)


def refusals():
    import accelerate

    def quantize(model):
        model.proj_out.to(torch.float8_e4m3fn)

    def offload_groups(model):  # diffusers 0.36 asks for an accelerator.
        with mock.patch.object(torch.accelerator, "current_accelerator", lambda: cpu):
            apply_group_offloading(model, cpu, offload_type="leaf_level")

    def differ(model):
        model.proj_out.bias.data += dist.get_rank()

    cpu, mesh = torch.device("cpu"), init_device_mesh("cpu", (2,))
    hooks = {
        "group offloading": offload_groups,
        "sequential offloading": lambda x: accelerate.cpu_offload(x, cpu),
        "layerwise casting": lambda x: x.enable_layerwise_casting(torch.bfloat16, torch.float32),
    }
    others = {
        "quantized weight": quantize,
        "already sharded": lambda x: fully_shard(x, mesh=mesh),
        "meta device": lambda x: x.to("meta"),
        r"different weights in Wan.*proj_out\.bias": differ,
    }
    for reason, change in (hooks | others).items():
        pipe = tiny_wan()
        change(pipe.transformer_2)
        before = [state_of(x) for x in (pipe.transformer, pipe.transformer_2)]
        with pytest.raises((ringlet.UnsupportedError, ValueError), match=reason):
            ringlet.enable_parallelism(pipe, config())
        assert [state_of(x) for x in (pipe.transformer, pipe.transformer_2)] == before
        if reason in hooks:
            ringlet.enable_parallelism(pipe, dataclasses.replace(config(), shard_weights=False))

    model, plain = pair(WAN)
    for method in ("enable_group_offload", "enable_layerwise_casting", "fuse_qkv_projections"):
        with pytest.raises(ringlet.UnsupportedError, match="shard_weights is True"):
            getattr(model, method)()

    def fail(*_):
        if dist.get_rank():
            raise KeyError("once")

    for _ in range(2):  # in a first forward, and in a lap
        with model.blocks[0].register_forward_hook(fail), pytest.raises(Exception, match="once"):
            run(model)
        close(run(model), run(plain))
    hooks["group offloading"](model)
    with pytest.raises(ringlet.UnsupportedError, match="now has group offloading"):
        run(model)

    model = build(WAN)
    model.fuse_qkv_projections()
    ringlet.enable_parallelism(model, config())
    close(run(model), run(plain))


def test_what_does_not_combine_is_refused_and_an_error_leaves_ranks_in_step(ranks):
    ranks(2).run(refusals)


def guided():
    pipe = tiny_wan()
    expected = film(pipe)
    ringlet.enable_parallelism(pipe, config(cfg=2))
    close(film(pipe), expected)
    assert is_all_sharded(pipe.transformer)

    model, plain = pair(FLUX)
    for each in (model, plain):
        each.enable_cache(diffusers.FirstBlockCacheConfig(threshold=1.0))
    for step in range(2):
        given = input_for(FLUX)
        given["hidden_states"] = given["hidden_states"] + 0.05 * step
        with torch.no_grad(), model.cache_context("cond"), plain.cache_context("cond"):
            close(model(**given)[0], plain(**given)[0])


def test_with_guidance_branches_and_a_cache(ranks):
    ranks(4).run(guided)


def compiled():
    graphs, stock = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    def only_dynamo(function, dynamic, options):
        return stock(function, dynamic=dynamic, backend=backend, fullgraph=True)

    model, plain = build(FLUX), build(FLUX)
    for each in (model, plain):
        del each.transformer_blocks[1:], each.single_transformer_blocks[1:]
    ringlet.enable_parallelism(model, config())
    fresh = functools.cache(ringlet.compiler._compiled.__wrapped__)
    with (
        mock.patch.object(torch, "compile", only_dynamo),
        mock.patch.object(ringlet.compiler, "_compiled", fresh),
        mock.patch.object(logging.getLogger("ringlet"), "warning") as warning,
    ):
        ringlet.compile(model)
        close(run(model, FLUX), run(plain, FLUX))
        count = len(graphs)
        close(run(model, FLUX), run(plain, FLUX))
    assert len(graphs) == count > 0
    assert "without a CUDA graph: its weights are sharded" in str(warning.call_args_list)

    model = sharded(plain := Routed())
    model.blocks[1].compile(backend=backend, fullgraph=True)  # as compile_repeated_blocks does
    with torch.no_grad():
        close(model([0, 1]), plain([0, 1]))
    assert len(graphs) > count


def test_blocks_stay_compiled(ranks):
    ranks(2).run(compiled)


def over_nccl():
    pipe, plain = tiny_wan(), tiny_wan().to("cuda")
    models = pipe.transformer, pipe.transformer_2, pipe.text_encoder
    matches = functools.partial(close, rtol=1e-3, atol=1e-3, check_device=False)  # TF32 in cuDNN

    def generate(pipe):
        pipe.set_progress_bar_config(disable=True)
        given = {"num_frames": 9, "height": 16, "width": 48, "num_inference_steps": 4}
        seed = torch.Generator().manual_seed(0)
        return pipe("a cat", **given, max_sequence_length=9, generator=seed, output_type="latent")[
            0
        ]

    expected, allocated = generate(plain), torch.cuda.memory_allocated()
    ringlet.enable_parallelism(pipe, config())
    assert pipe.device.type == "cpu"
    assert torch.cuda.memory_allocated() <= allocated
    with pytest.raises(ValueError, match=r'pipe\.to\("cuda"\)'):
        generate(pipe)
    pipe.to("cuda")
    assert pipe.device.type == pipe._execution_device.type == "cuda"
    matches(generate(pipe), expected)
    assert all(map(is_all_sharded, models))
    ringlet.disable_parallelism(pipe.to("cpu"))
    close(pipe.transformer.state_dict(), plain.transformer.state_dict(), check_device=False)

    ringlet.enable_parallelism(pipe.to("cuda"), config(cfg=2))
    matches(generate(pipe), expected)
    ringlet.enable_parallelism(pipe, config(ring=2))
    pipe.enable_model_cpu_offload()
    matches(generate(pipe), expected)
    assert pipe.transformer.device.type == "cpu"


def compiled_over_nccl():
    model, plain = (x.cuda() for x in pair(WAN))
    given = {name: x.cuda() for name, x in input_for(WAN).items()}
    for each in (model, plain):
        each(**given)[0].square().mean().backward()
    weights = [x.blocks[0].attn1.to_q.weight for x in (model, plain)]
    close(weights[0].grad.full_tensor(), weights[1].grad, rtol=1e-3, atol=1e-3)
    ringlet.compile(model)
    with torch.no_grad():
        for _ in range(3):
            close(model(**given)[0], plain(**given)[0], rtol=1e-3, atol=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("case", [over_nccl, compiled_over_nccl])
def test_over_nccl(ranks, case):
    ranks(2, "cuda").run(case)


def test_the_benchmark_runs_on_the_fake_process_group(capsys):
    benchmark.main(["tiny"])
    whole, shards = (line.split() for line in capsys.readouterr().out.splitlines()[1:])
    assert (whole[1], float(whole[3])) == ("False", 1)
    assert (shards[1], float(shards[3])) == ("True", 0.25)
