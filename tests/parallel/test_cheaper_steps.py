"""What a training step needn't compute or send twice."""

import contextlib
import functools
import gc
import warnings
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import ringlet
from ringlet import ContextParallelConfig as Config
from ringlet.dispatch import autograd
from ringlet.execution import executor
from ringlet.parallel import same_gradients
from tests.parallel.test_even_ulysses import in_groups
from tests.support import oracle
from tests.support.cases import noise
from tests.support.decoders import batch, decoder

KEEPING = {"use_reentrant": False, "context_fn": ringlet.keep_attention}
WAYS = {
    "plain": lambda layer, x: layer(x),
    "checkpoint": functools.partial(checkpoint, use_reentrant=False),
    "keeping": functools.partial(checkpoint, **KEEPING),
}


def two_calls(x, attend):
    first = attend(x.sin(), x.cos(), x * 2)
    return attend(first, x, first.cos()).sin()


def expected_gradient():
    x = noise(1, 12, 12, 8).double().requires_grad_()
    two_calls(x, lambda *qkv: oracle.attention(*qkv, causal=True)[0]).sum().backward()
    return x.grad


def step(config, way, most=None):
    """The whole gradient, and for each call, how often it ran and how many tensors it sent."""
    sharding, sent, send = ringlet.Sharding(config, 12), [], dist.all_to_all_single
    x = sharding.split(noise(1, 12, 12, 8), 1).requires_grad_()
    attend = functools.partial(ringlet.attention, causal=True, sharding=sharding)

    def sending(result, flat, *args, **kwargs):
        sent.append(flat.numel() // x.numel())  # The LSE is too small to count.
        return send(result, flat, *args, **kwargs)

    with (
        mock.patch.object(executor, "forward", wraps=executor.forward) as forward,
        mock.patch.object(dist, "all_to_all_single", sending),
        mock.patch.object(autograd, "_MOST_SCATTERED", 2**20 if most is None else most),
    ):
        WAYS[way](functools.partial(two_calls, attend=attend), x).sum().backward()
    return sharding.gather(x.grad, 1), forward.call_count / 2, sum(sent) / 2


@pytest.mark.parametrize(
    ("way", "most", "forwards", "tensors"),
    [
        ("plain", None, 1, 4 + 4),
        ("plain", 0, 1, 4 + 8),
        ("checkpoint", 0, 2, 4 + 4 + 4),
        ("keeping", None, 1, 4 + 8),
    ],
)
def test_ulysses_repeats_only_what_there_is_no_room_to_keep(ranks, way, most, forwards, tensors):
    for gradient, *counts in ranks(2).run(step, Config(1, 2), way, most):
        assert oracle.relative_error(gradient, expected_gradient()) < 1e-5
        assert counts == [forwards, tensors]


def step_in_groups(*arguments):
    return in_groups(lambda: step(*arguments))


@pytest.mark.parametrize("way", ["plain", "keeping"])
def test_beside_a_ring_and_in_groups_of_heads(ranks, way):
    results = ranks(4).run(step, Config(2, 2), way) + ranks(2).run(
        step_in_groups, Config(1, 2), way
    )
    for gradient, forwards, _ in results:
        assert forwards == 1 and oracle.relative_error(gradient, expected_gradient()) < 1e-5


def one_rank_has_no_room():
    with pytest.raises(ValueError, match=r"disagree on operation: .* its forward kept"):
        step(Config(1, 2), "plain", most=dist.get_rank() * 2**20)


def test_ranks_that_kept_other_tensors_raise(ranks):
    ranks(2).run(one_rank_has_no_room)


def gradient_of(layer, run, times=1):
    torch.manual_seed(0)
    x = noise(1, 12, 12, 8).requires_grad_()
    loss = run(layer, x).sum()
    for _ in range(times):
        loss.backward(retain_graph=True)
    return x.grad


def test_kept_results_serve_dropout_the_lse_and_a_second_backward():
    def layer(x):
        out, lse = ringlet.attention(x, x.cos(), x, dropout_p=0.25, return_lse=True)
        return out.sin().sum() + lse.sum()

    found, expected = (gradient_of(layer, WAYS[way], times=2) for way in ("keeping", "plain"))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
def test_a_kernel_with_torchs_own_gradients_is_not_repeated(layout):
    def attend(*qkv):
        flip = (lambda x: x.transpose(1, 2)) if layout == "bhsd" else (lambda x: x)
        return flip(ringlet.attention(*map(flip, qkv), causal=True, layout=layout))

    with torch.profiler.profile() as profile:
        gradient = gradient_of(functools.partial(two_calls, attend=attend), WAYS["keeping"])
    kernels = [x for x in profile.events() if x.name.endswith("flash_attention_for_cpu")]
    assert len(kernels) == 2 and oracle.relative_error(gradient, expected_gradient()) < 1e-5


def test_a_result_that_was_written_to_is_computed_again():
    def layer(x):
        return ringlet.attention(x, x, x, return_lse=True)[0].add_(1).sin()

    assert gradient_of(layer, WAYS["keeping"]).equal(gradient_of(layer, WAYS["checkpoint"]))


def test_nothing_is_kept_after_the_backward():
    made, forward = [], executor.forward

    def noting(*arguments):
        results = forward(*arguments)
        made.append(weakref.ref(results[0].untyped_storage()))
        return results

    x = noise(1, 12, 12, 8).requires_grad_()
    with mock.patch.object(executor, "forward", noting):
        loss = WAYS["keeping"](lambda x: ringlet.attention(x, x, x, return_lse=True)[0].sin(), x)
    assert made[0]() is not None
    loss.sum().backward()
    gc.collect()
    assert made[0]() is None


def test_a_compiled_checkpoint_keeps_them_too():
    def run(x):
        return checkpoint(layer, x, use_reentrant=False, context_fn=ringlet.keep_attention)

    def layer(x):
        return two_calls(x, functools.partial(ringlet.attention, causal=True))

    compiled = torch.compile(run, backend="aot_eager", fullgraph=True)
    x = noise(1, 12, 12, 8).requires_grad_()
    with mock.patch.object(executor, "forward", wraps=executor.forward) as forward:
        compiled(x).sum().backward()
    torch._dynamo.reset()
    assert forward.call_count == 2 and oracle.relative_error(x.grad, expected_gradient()) < 1e-5


def warnings_of_training(way):
    model, ids = decoder("llama").train(), batch("plain")[0]["input_ids"]
    ringlet.enable_parallelism(model, Config(2))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    wrapped = DistributedDataParallel(model) if way == "DDP" else model
    wrapped(ids, labels=ids).loss.backward()
    for weight in model.parameters() if way == "by hand" else ():
        dist.all_reduce(weight.grad)
    with warnings.catch_warnings(record=True) as caught, contextlib.ExitStack() as undo:
        warnings.simplefilter("always")
        if way == "one rank skips":
            undo.enter_context(mock.patch.object(same_gradients, "_SECONDS", 0.1))
        if not (way == "one rank skips" and dist.get_rank()):
            optimizer.step()
    return [str(x.message) for x in caught]


@pytest.mark.parametrize("way", ["DDP", "by hand", "one rank skips", "nobody"])
def test_gradients_that_nobody_averages_give_a_warning(ranks, way):
    for messages in ranks(2).run(warnings_of_training, way):
        assert ["nobody has averaged" in x for x in messages] == [True] * (way == "nobody")
