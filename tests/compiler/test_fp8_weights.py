"""FP8 weights, with LoRA, under every strategy, and compiled."""

import copy
import gc
import importlib
import sys
import weakref
from unittest import mock

import accelerate
import peft
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import ringlet
from ringlet import ContextParallelConfig as Config
from ringlet.compiler.snapshot import Snapshot
from ringlet.diffusers.fp8_weights import check_fp8_weights, quantize_weights
from ringlet.parallel.same_weights import WeightWatch
from tests.compiler.test_any_size import DEVICE
from tests.compiler.test_hooked_steps import counting_graphs
from tests.support import flux, oracle
from tests.support.cases import GPU, noise
from tests.support.denoisers import build
from tests.support.fp8_weights import fp8_anywhere, quantized
from tests.support.fusions import noting_fusions, one_block_of_each
from tests.support.sparse_models import WAN, step
from tests.support.watching import watching_attention

pytest.importorskip("torchao")
pytestmark = [
    pytest.mark.filterwarnings("ignore:TorchaoLoraLinear was instantiated"),
    *([GPU] if DEVICE == "cuda" else []),
]
EPS = torch.finfo(torch.bfloat16).eps
FP8_ERROR = 0.04  # Rounding both operands to e4m3 gives a GEMM this relative error on noise.


def denoiser():
    return one_block_of_each(DEVICE, torch.bfloat16)


def run(model, scale=1.0, **sizes):
    given = flux.step_input(model, **sizes) | {"joint_attention_kwargs": {"scale": scale}}
    return step(model, given).double()


def fp8_layers(model):
    kinds = {path: type(getattr(x, "weight", None)).__name__ for path, x in model.named_modules()}
    return {path for path, kind in kinds.items() if kind == "Float8Tensor"}


def add_lora(model, name="default", seed=1, rank=4):
    targets = ["to_v", "proj_mlp", "net.2", "norm1.linear"]
    model.add_adapter(peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=targets), name)
    generator = torch.Generator().manual_seed(seed)
    for path, weight in model.named_parameters():
        if f".{name}." in path:
            values = torch.randn(weight.shape, generator=generator) * weight.shape[1] ** -0.5
            weight.data.copy_(values)
    return model


def assert_same_effect(output, plain, in_bf16, plain_in_bf16):
    """Any change rounds the activations anew, so the effect is measured along that in bf16."""
    effect, expected = output - plain, in_bf16 - plain_in_bf16
    assert abs((effect * expected).sum() / expected.square().sum() - 1) < 0.05
    assert oracle.relative_error(output, in_bf16) < FP8_ERROR


def test_only_the_blocks_own_layers_are_quantized_and_inductor_is_left_alone():
    pipeline = flux.tiny_pipeline().to(DEVICE, torch.bfloat16)
    model, settings = pipeline.transformer, torch._inductor.config.get_config_copy()
    linear = {path for path, x in model.named_modules() if isinstance(x, torch.nn.Linear)}
    expected = run(add_lora(model, rank=16))
    quantized(quantized(pipeline))
    found = {path.removesuffix(".base_layer") for path in fp8_layers(model)}
    assert found == {path for path in linear if "blocks" in path}
    assert not fp8_layers(pipeline.text_encoder_2)
    assert 0 < oracle.relative_error(run(model), expected) < FP8_ERROR
    assert torch._inductor.config.get_config_copy() == settings


@torch.no_grad()
def test_a_token_or_a_row_of_zeros_gives_no_nan():
    model = denoiser()
    layer = model.transformer_blocks[0].attn.to_q
    layer.weight[3] = 0
    x = flux.noise(4, layer.in_features).to(layer.weight)
    x[1] = 0
    expected = layer(x)
    quantized(model)
    assert layer(x)[1].equal(layer.bias) and layer(x)[:, 3].equal(expected[:, 3])


@pytest.mark.parametrize("order", ["before", "after"])
def test_a_lora_has_its_effect_at_each_scale_and_can_be_swapped(order):
    exact, plain = add_lora(denoiser()), run(quantized(denoiser()))
    model = (
        quantized(add_lora(denoiser())) if order == "before" else add_lora(quantized(denoiser()))
    )
    for scale in (1, 0.5):
        assert_same_effect(run(model, scale), plain, run(exact, scale), run(exact, 0))
    assert run(model, 0).equal(plain)
    for each in (model, exact):
        add_lora(each, "other", seed=2).set_adapters("other", 0.5)
    assert_same_effect(run(model), plain, run(exact), run(denoiser()))
    model.unload_lora()
    assert run(model).equal(plain)


def test_a_compiled_lora_has_its_effect():
    def single(model):
        del model.transformer_blocks[0]
        return model

    exact, model = single(add_lora(denoiser())), single(add_lora(quantized(denoiser())))
    plain = run(single(quantized(denoiser())))
    with counting_graphs() as (_, graphs_run):
        ringlet.compile(model)
        assert_same_effect(run(model), plain, run(exact), run(exact, 0))
        assert run(model, 0).equal(plain) and len(graphs_run) == 2


def test_a_lora_is_fused_before_quantizing_or_refused():
    pipeline = flux.tiny_pipeline().to(DEVICE, torch.bfloat16)
    model = pipeline.transformer
    plain, plain_fp8 = run(model), run(quantized(copy.deepcopy(model)))
    adapted = run(add_lora(model))
    unfused = quantized(copy.deepcopy(model))
    pipeline.fuse_lora()
    with pytest.raises(ringlet.UnsupportedError, match=r"is fused into .* unload_lora_weights"):
        quantized(pipeline)
    assert not fp8_layers(model)
    pipeline.unload_lora_weights()
    assert_same_effect(run(quantized(pipeline).transformer), plain_fp8, adapted, plain)

    pipeline.transformer, before = unfused, run(unfused)
    with pytest.raises(ringlet.UnsupportedError, match="a LoRA can't be fused"):
        pipeline.fuse_lora(lora_scale=0.5)
    assert run(unfused).equal(before)


def differences_from_one_device(config):
    model, sizes = add_lora(quantized(denoiser())), [{"text": 7}, {"text": 1, "batch": 1}]
    expected = [run(model, **size) for size in sizes]
    ringlet.enable_parallelism(model, config)
    model.transformer_blocks[0].ff.register_forward_hook(  # A trial runs FP8 layers too.
        lambda layer, args, _: layer.forward(*args)
    )
    assert ringlet.verify(model, **flux.step_input(model))
    return list(map(oracle.relative_error, [run(model, **size) for size in sizes], expected))


@pytest.mark.parametrize(
    "config",
    [Config(2), Config(2, 1, "allgather"), Config(1, 2), Config(2, 2)],
    ids=["ring", "allgather", "ulysses", "unified"],
)
def test_every_strategy_gives_one_devices_result(ranks, config):
    """With one token of text, some ranks have none."""
    pool = ranks(config.ring_degree * config.ulysses_degree, DEVICE)
    for errors in pool.run(differences_from_one_device, config):
        assert max(errors) < 2 * EPS


def guided(config):
    pipeline = quantized(flux.tiny_pipeline().to(DEVICE, torch.bfloat16))
    pipeline.set_progress_bar_config(disable=True)
    given = {"negative_prompt": "blue", "true_cfg_scale": 2.0, "height": 32, "width": 32}
    given |= {"num_inference_steps": 2, "max_sequence_length": 8, "output_type": "latent"}
    ringlet.set_attention_backend(pipeline, "auto")
    expected = pipeline("red", generator=torch.Generator().manual_seed(0), **given).images
    ringlet.enable_parallelism(pipeline, config)
    with watching_attention() as plans:
        latents = pipeline("red", generator=torch.Generator().manual_seed(0), **given).images
    ringlet.disable_parallelism(pipeline)
    return latents.equal(expected), len(plans) < 2 * 2 * 4


def test_guidance_branches_give_one_devices_result(ranks):
    assert ranks(2, DEVICE).run(guided, ringlet.ParallelConfig(cfg_degree=2)) == [(True, True)] * 2


@torch.no_grad()
def run_with_other_weights():
    model = quantized(denoiser())
    ringlet.enable_parallelism(model, Config(1, 2))
    expected, blocks = run(model), model.transformer_blocks[0]
    own = blocks.attn.to_q.weight.clone()
    if dist.get_rank():
        blocks.attn.to_q.weight.copy_(blocks.attn.to_k.weight)
    with pytest.raises(ValueError, match=r"different weights: for .*to_q\.weight\.qdata"):
        run(model)
    blocks.attn.to_q.weight.copy_(own)
    assert run(model).equal(expected)


def test_ranks_compare_their_fp8_weights(ranks):
    ranks(2, DEVICE).run(run_with_other_weights)


def shard_and_quantize():
    config, model = ringlet.ParallelConfig(Config(1, 2), shard_weights=True), denoiser()
    with pytest.raises(ringlet.UnsupportedError, match="leave shard_weights off"):
        ringlet.enable_parallelism(quantized(denoiser()), config)
    ringlet.enable_parallelism(model, config)
    with pytest.raises(ringlet.UnsupportedError, match="shard_weights is True"):
        quantized(model)
    ringlet.disable_parallelism(model)
    assert not fp8_layers(model)


def test_sharded_weights_are_refused_in_either_order(ranks):
    ranks(2, DEVICE).run(shard_and_quantize)


@torch.no_grad()
def test_moving_an_fp8_weight_is_noticed_and_frees_it():
    model = denoiser()
    snapshot, watch = Snapshot(model), WeightWatch(model)
    layer = quantized(model).transformer_blocks[0].attn.to_q
    assert not snapshot.is_current() and watch.has_changed()
    snapshot, watch = Snapshot(model), WeightWatch(model)
    run(model)
    assert snapshot.is_current() and not watch.has_changed()
    values = weakref.ref(layer.weight.qdata)
    layer._apply(torch.clone)  # as `to` does
    gc.collect()
    assert not snapshot.is_current() and watch.has_changed() and values() is None


@pytest.mark.parametrize("dynamic", [pytest.param(False, marks=GPU), True])
def test_rope_and_gelu_are_fused_and_an_input_is_quantized_once(dynamic):
    pytest.importorskip("triton")
    exact, model = one_block_of_each(DEVICE, torch.float64), quantized(denoiser())
    del exact.transformer_blocks[0], model.transformer_blocks[0]
    sizes = [{"text": 3, "image": n, "batch": 1} for n in (6, 9)[: 1 + dynamic]]

    def errors():
        return torch.tensor(
            [oracle.relative_error(run(model, **x), run(exact, **x)) for x in sizes]
        )

    eager = errors()
    with noting_fusions(DEVICE) as seen:
        ringlet.compile(model, dynamic=dynamic)
        assert (errors() < 1.25 * eager).all()
    names = "aten._scaled_mm", "aten.amax", "ringlet.gelu_to_fp8", "ringlet.rope"
    assert [[counts[f"{x}.default"] for x in names] for counts in seen] == [[6, 2, 1, 2]]
    assert seen[0]["norms"] == 2


@GPU
@pytest.mark.parametrize("widths", [(0, 48), (3072, 12288), (0, 8960), (16, 2048)], ids=str)
def test_the_fused_gelu_rounds_each_token_to_its_own_scale(widths):
    importlib.import_module("ringlet.compiler.fp8_inputs")
    sizes = torch.logspace(-4, 2, 33)[:, None]
    front, x = (noise(33, n, seed=n).mul(sizes).cuda().bfloat16() for n in widths)
    front[1], x[1], x[2, -1] = 0, 0, torch.nan
    values, scales = torch.ops.ringlet.gelu_to_fp8(x, front if widths[0] else None, 1e-12)
    exact = torch.cat([front.double(), F.gelu(x.double(), approximate="tanh")], 1)
    largest = exact.nan_to_num().abs().amax(1, keepdim=True).clamp(min=1e-12)
    torch.testing.assert_close(scales.double(), largest / 448, rtol=EPS, atol=0)
    # Half a step of e4m3, whose subnormal numbers lie 2 ** -9 apart, after one rounding to bf16
    within = {"rtol": 2**-4 + EPS, "atol": 2**-10, "equal_nan": True}
    torch.testing.assert_close(values.double(), exact / scales, **within)


def of_odd_width(_):
    model = build(WAN)
    return type(model).from_config(model.config, attention_head_dim=12).bfloat16()


def with_offloading(model):
    return accelerate.cpu_offload(model, model.device)


def with_group_offloading(model):
    model.enable_group_offload(model.device, offload_type="leaf_level")
    return model


@pytest.mark.parametrize(
    ("prepare", "message"),
    [
        (lambda model: model.half(), "torch.float16. Load it with torch_dtype=torch.bfloat16"),
        (with_offloading, "are offloaded"),
        (with_group_offloading, "are offloaded"),
        (of_odd_width, "multiples of 16"),
    ],
)
def test_a_model_that_cannot_have_them_is_refused(prepare, message):
    model = prepare(denoiser())
    with fp8_anywhere(), pytest.raises(ringlet.UnsupportedError, match=message):
        quantize_weights(model)
    assert not fp8_layers(model)


def test_the_device_and_torchao_are_checked_without_a_model():
    with pytest.raises(ringlet.UnsupportedError, match=r"8\.9 or more.*the device is cpu"):
        check_fp8_weights(torch.device("cpu"))
    a100 = {"is_available": lambda: True, "get_device_capability": lambda _: (8, 0)}
    with (
        mock.patch.multiple(torch.cuda, get_device_name=lambda _: "A100", **a100),
        pytest.raises(ringlet.UnsupportedError, match=r"A100 has 8\.0"),
    ):
        check_fp8_weights("cuda")
    with mock.patch.dict(sys.modules, torchao=None):  # noqa: SIM117
        with pytest.raises(ringlet.UnsupportedError, match=r"pip install .*ringlet\[fp8\]"):
            check_fp8_weights("cuda")
    with mock.patch("torchao.__version__", "0.9.0"):  # noqa: SIM117
        with pytest.raises(ringlet.UnsupportedError, match=r"torchao is 0\.9\.0"):
            check_fp8_weights("cuda")


def compiled_on_a_gpu(config):
    """With Inductor and CUDA graphs, through a change of the LoRA's scale and of the size."""
    exact, model = add_lora(denoiser()), add_lora(quantized(denoiser()))
    ringlet.set_attention_backend(model, "auto")
    if config:
        ringlet.enable_parallelism(model, config)
    ringlet.compile(model)
    for image in (15, 24):
        outputs = {}
        for scale in (0, 0.5, 1):
            model.set_adapters("default", scale)
            first, _ = run(model, image=image), run(model, image=image)
            with watching_attention() as plans:
                outputs[scale] = run(model, image=image)
            assert not plans and outputs[scale].equal(first)
        for scale in (0.5, 1):
            expected = run(exact, scale, image=image), run(exact, 0, image=image)
            assert_same_effect(outputs[scale], outputs[0], *expected)
    if config:
        dist.destroy_process_group()


@GPU
def test_compiled_and_replayed_on_a_gpu():
    compiled_on_a_gpu(None)


@GPU
@pytest.mark.parametrize("config", [Config(2), Config(1, 2), Config(2, 2)], ids=str)
def test_compiled_and_replayed_over_nccl(ranks, config):
    pool = ranks(config.ring_degree * config.ulysses_degree, "cuda")
    pool.run(compiled_on_a_gpu, config)
    pool.close()
