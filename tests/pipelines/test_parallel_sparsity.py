"""A parallel denoiser with `sparsity` equals the same in one process, or is refused."""

import peft
import pytest
import torch

import ringlet
from ringlet import ContextParallelConfig as Config
from ringlet import ParallelConfig
from tests.support import caching
from tests.support.denoisers import build, input_for
from tests.support.sparse_models import (
    COGVIDEOX,
    WAN,
    assert_same,
    long_input,
    routed,
    sparse,
    step,
)

HUNYUAN = "HunyuanVideoTransformer3DModel"


def with_lora(model):
    torch.manual_seed(1)
    model.add_adapter(peft.LoraConfig(target_modules=["to_k", "proj_out"], init_lora_weights=False))


def generation(name, config, change=None, **options):
    """An exact step and a sparse one, each of one sample."""
    model, given = sparse(name, exact_steps=1, **options), long_input(name)
    given = {key: x[:1] if torch.is_tensor(x) else x for key, x in given.items()}
    if config:
        ringlet.enable_parallelism(model, config)
    if change:
        change(model)
    outputs = [step(model, given, t) for t in (900, 900, 500, 500)]  # two guidance calls each
    return torch.stack(outputs)


@pytest.mark.parametrize(
    ("name", "size", "config", "change"),
    [
        (WAN, 2, Config(2), with_lora),
        (COGVIDEOX, 2, Config(1, 2), None),
        (HUNYUAN, 4, Config(2, 2), None),
        (WAN, 4, ParallelConfig(Config(2), cfg_degree=2), None),
    ],
    ids=["ring and LoRA", "Ulysses", "unified", "guidance"],
)
def test_it_equals_one_process(ranks, name, size, config, change):
    expected = generation(name, None, change)
    assert (expected - generation(name, None, change, sparsity=0)).abs().max() > 1e-3
    for outputs in ranks(size).run(generation, name, config, change):
        assert_same(outputs, expected)


@torch.no_grad()
def cached(config):
    model = sparse(WAN, exact_steps=3)
    caching.enable_cache(model, "first_block_cache")
    if config:
        ringlet.enable_parallelism(model, config)
    outputs = []

    def denoise(number):
        with caching.in_step(model, number):
            given = caching.step_input(long_input(WAN), number)
            outputs.append(step(model, given, 900 - number / 100))

    return outputs, [len(routed(denoise, number)) for number in range(4)]


def test_steps_that_a_cache_skips_are_counted(ranks):
    expected = cached(None)
    assert expected[1] == [0, 0, 0, 1]
    for outputs in ranks(2).run(cached, Config(1, 2)):
        assert_same(outputs, expected)


def by_turns():
    """In the second step there is one call, which only the first branch runs."""
    model, given = sparse(WAN, exact_steps=2), input_for(WAN)
    given = {name: x[:1] for name, x in given.items()}
    ringlet.enable_parallelism(model, ParallelConfig(cfg_degree=2))

    def denoise(timestep, calls):
        return sum([step(model, given, timestep) for _ in range(calls)]).sum()

    counts = [len(routed(denoise, *each)) for each in [(900, 2), (800, 1), (700, 2)]]
    ringlet.disable_parallelism(model)
    return counts


def test_a_branch_counts_the_steps_that_it_leaves_to_another(ranks):
    assert ranks(2).run(by_turns) == [[0, 0, 1]] * 2


def verified(quantize):
    model, given, found = build(WAN), long_input(WAN), []
    ringlet.enable_parallelism(model, Config(1, 2))
    sparse(model, quantize=quantize, exact_steps=1)
    spans = routed(lambda: found.append(ringlet.verify(model, **given)))
    assert found[0], str(found[0])
    assert len(spans) == 2 and not routed(step, model, given, 100)  # It isn't counted as a step.
    before = step(model, given, 50)
    ringlet.disable_parallelism(model)
    if not quantize:
        assert_same(step(model, given, 50), before)
    ringlet.enable_parallelism(model, Config(2))
    model.reset_attention_backend()
    assert_same(step(model, given, 10), step(build(WAN), given, 10))


@pytest.mark.parametrize("quantize", [False, "always"])
def test_verify_compares_a_sparse_step_with_a_sparse_step(ranks, quantize):
    ranks(2).run(verified, quantize)


def disagreeing(config):
    model, given, rank = build(WAN), input_for(WAN), torch.distributed.get_rank()
    ringlet.enable_parallelism(model, config)
    for options in ({"sparsity": rank / 2}, {"exact_layers": rank}):
        with pytest.raises(ValueError, match="sparsity"):
            step(sparse(model, **options), given).sum()
    assert_same(step(sparse(model), given), step(build(WAN), given))
    ringlet.disable_parallelism(model)


@pytest.mark.parametrize("config", [Config(2), ParallelConfig(cfg_degree=2)], ids=["ring", "cfg"])
def test_ranks_with_different_sparsity_are_refused(ranks, config):
    ranks(2).run(disagreeing, config)


def with_a_short_prompt():
    name = "QwenImageTransformer2DModel"
    model = sparse(name, exact_steps=0)
    ringlet.enable_parallelism(model, Config(2))
    with pytest.raises(ringlet.UnsupportedError, match=r"\[1, 15\] tokens.*a longer prompt"):
        step(model, input_for(name, text=1))
    assert routed(step, model, input_for(name, text=2)) == [(0, 2)]


def test_padding_that_would_shift_the_blocks_is_refused(ranks):
    ranks(2).run(with_a_short_prompt)
