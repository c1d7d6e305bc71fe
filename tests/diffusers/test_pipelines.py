"""Whole FLUX pipelines, loaded through `from_pretrained`, on real ranks."""

import pytest
import torch
import torch.distributed as dist
from diffusers import AutoModel, DiffusionPipeline
from diffusers.models import attention_dispatch

import ringlet
from ringlet.backends.registry import canonical
from ringlet.diffusers import ContextParallelConfig, ParallelConfig
from ringlet.diffusers.internals import VERSION
from tests.standins import standing_in
from tests.support import oracle
from tests.support.cases import GPU
from tests.support.flux import draw
from tests.support.watching import watching_attention

DEGREES = pytest.mark.parametrize("degrees", [(2, 1), (1, 2), (2, 2)], ids=str)
ODD = {"height": 24, "width": 40, "text": 13}  # 15 image tokens


def draw_in_parallel(folder, degrees, sizes):
    pipeline = DiffusionPipeline.from_pretrained(folder)
    ringlet.enable_parallelism(pipeline, ContextParallelConfig(*degrees))
    tokens = []
    block = pipeline.transformer.single_transformer_blocks[0]
    block.attn.register_forward_hook(lambda _, __, out: tokens.append(out.shape[1]))
    return [draw(pipeline, **size) for size in sizes], tokens[0]


@pytest.mark.parametrize("heads", [3, 4])
@DEGREES
def test_a_pipeline_matches_one_process(ranks, saved, degrees, heads):
    pool, sizes = ranks(degrees[0] * degrees[1]), [{}, ODD]
    expected = [draw(DiffusionPipeline.from_pretrained(saved[heads]), **size) for size in sizes]
    for images, tokens in pool.run(draw_in_parallel, saved[heads], degrees, sizes):
        assert tokens == 32 // (degrees[0] * degrees[1])
        torch.testing.assert_close(images, expected, rtol=0, atol=1e-5)


def script_at_load(folder, config, backend, device="cpu", dtype=torch.float32):
    transformer = AutoModel.from_pretrained(
        folder, subfolder="transformer", torch_dtype=dtype, parallel_config=config
    )
    pipeline = DiffusionPipeline.from_pretrained(folder, transformer=transformer, torch_dtype=dtype)
    pipeline.to(device)
    pipeline.transformer.set_attention_backend(backend)
    return draw_on_ringlet(pipeline)


def script_after_load(folder, config, backend, device="cpu", dtype=torch.float32):
    pipeline = DiffusionPipeline.from_pretrained(folder, torch_dtype=dtype).to(device)
    pipeline.transformer.set_attention_backend(backend)
    pipeline.transformer.enable_parallelism(config=config)
    return draw_on_ringlet(pipeline)


def draw_on_ringlet(pipeline):
    """The image, and the backends that drew it."""
    with watching_attention() as plans:
        return draw(pipeline, **ODD), {plan.backend.name for plan in plans}


@pytest.mark.parametrize(
    ("script", "config", "backend", "used"),
    [
        (script_at_load, ContextParallelConfig(ring_degree=2), "native", "cpu"),
        (script_at_load, ParallelConfig(ContextParallelConfig(1, 2)), "reference", "reference"),
        (script_after_load, ContextParallelConfig(2, convert_to_fp32=False), "native", "cpu"),
        (script_after_load, ContextParallelConfig(ring_degree=2), "_native_math", "reference"),
    ],
)
def test_diffusers_scripts_with_only_the_import_changed(
    ranks, saved, script, config, backend, used
):
    expected = draw(DiffusionPipeline.from_pretrained(saved[3]), **ODD)
    for image, backends in ranks(2).run(script, saved[3], config, backend):
        assert backends == {used}
        torch.testing.assert_close(image, expected, rtol=0, atol=1e-5)


def on_a_standin(script, folder, config, backend):
    name = canonical(backend)
    with standing_in(name) as (patch, module):
        # diffusers looked for Ascend's package when it was imported.
        patch.setattr(attention_dispatch, "_CAN_USE_NPU_ATTN", True)
        patch.setattr(
            attention_dispatch,
            "npu_fusion_attention",
            getattr(module, "npu_fusion_attention", None),
        )
        return script(folder, config, backend, dtype=torch.bfloat16)


def script_on_ascend(folder, config, backend, dtype):
    pipeline = DiffusionPipeline.from_pretrained(folder, torch_dtype=dtype)
    pipeline.transformer.set_attention_backend(backend)
    if dist.is_initialized():
        config = ContextParallelConfig(ulysses_degree=dist.get_world_size())
        pipeline.transformer.enable_parallelism(config=config)
    return draw_on_ringlet(pipeline)


@pytest.mark.parametrize(
    ("script", "degrees", "backend"),
    [
        (script_at_load, (2, 1), "flash_hub"),
        (script_at_load, (2, 2), "_flash_3_hub"),
        (script_at_load, (1, 2), "sage_hub"),
        (script_at_load, (2, 1), "sage_hub"),
        (script_on_ascend, (1, 2), "_native_npu"),
        (script_on_ascend, (1, 1), "_native_npu"),
    ],
)
def test_the_scripts_with_vendors_backends(ranks, saved, script, degrees, backend):
    if degrees == (1, 1) and VERSION == (0, 36):
        pytest.skip("diffusers' own call is in a layout that the stand-in lacks")
    plain = draw(DiffusionPipeline.from_pretrained(saved[3], torch_dtype=torch.bfloat16), **ODD)
    size, job = (
        degrees[0] * degrees[1],
        (script, saved[3], ContextParallelConfig(*degrees), backend),
    )
    for image, backends in (
        ranks(size).run(on_a_standin, *job) if size > 1 else [on_a_standin(*job)]
    ):
        assert backends == (
            {canonical(backend)} if size > 1 else set()
        )  # Alone, it stays diffusers'.
        assert oracle.relative_error(image, plain) < 2 * torch.finfo(torch.bfloat16).eps


@GPU
@pytest.mark.parametrize(
    ("script", "degrees", "backend", "used"),
    [
        (script_at_load, (2, 1), "native", "hopper"),
        (script_at_load, (1, 2), "native", "hopper"),
        (script_at_load, (2, 2), "native", "hopper"),
        (script_after_load, (2, 1), "_native_cudnn", "cudnn"),
    ],
)
def test_the_scripts_over_nccl(ranks, saved, script, degrees, backend, used):
    stock = DiffusionPipeline.from_pretrained(saved[3], torch_dtype=torch.bfloat16).to("cuda")
    plain = draw(stock, **ODD)
    pool, config = ranks(degrees[0] * degrees[1], "cuda"), ContextParallelConfig(*degrees)
    for image, backends in pool.run(script, saved[3], config, backend, "cuda", torch.bfloat16):
        assert backends == {used}
        assert oracle.relative_error(image, plain) < 2 * torch.finfo(torch.bfloat16).eps


def draw_from_own_noise(folder):
    pipeline = DiffusionPipeline.from_pretrained(folder)
    ringlet.enable_parallelism(pipeline, ContextParallelConfig(ring_degree=2))
    with pytest.raises(ValueError) as caught:
        draw(pipeline, seed=dist.get_rank())
    return str(caught.value)


def test_ranks_that_start_from_different_noise_are_reported(ranks, saved):
    for message in ranks(2).run(draw_from_own_noise, saved[3]):
        assert "different hidden_states" in message and "manual_seed" in message
