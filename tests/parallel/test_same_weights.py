"""Weights and adapters that differ among ranks are refused."""

import copy
import tempfile
import warnings
import weakref
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist

import ringlet
from ringlet import ContextParallelConfig as Config
from tests.support.decoders import decoder
from tests.support.flux import step_input, transformer
from tests.support.out_of_step import Pair, outcome, tokens


def lora(seed=0):
    torch.manual_seed(seed)
    return peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)


def with_two_adapters(model):
    model = peft.get_peft_model(model, lora())
    model.add_adapter("other", lora(1))
    return model.eval()


def weight_of(model):
    return model.get_submodule("model.model.layers.1.mlp.up_proj").weight


def replace_weight(model):
    layer = model.get_submodule("model.model.layers.0.mlp.up_proj")
    layer.weight = torch.nn.Parameter(layer.weight.flip(0))


def scale_adapter(model):
    model.get_submodule("model.model.layers.0.self_attn.v_proj").set_scale("other", 2.0)


CHANGES = [
    ("up_proj.weight", lambda model: weight_of(model).detach()[3, 5].add_(1e-3)),
    ("up_proj.weight", lambda model: setattr(weight_of(model), "data", -weight_of(model).data)),
    ("up_proj.weight", replace_weight),
    ("'other'", lambda model: model.set_adapter("other")),
    ("'other': '8'", scale_adapter),
    ("third", lambda model: model.add_adapter("third", lora(2))),
    ("v_proj", lambda model: model.merge_adapter()),
]


def changes_on_one_rank_first():
    pair, outcomes = Pair(Config(2), with_two_adapters), []
    for _, change in CHANGES:
        pair.check()
        if dist.get_rank() == 1:
            change(pair.model)
        outcomes.append(outcome(pair.check))
        if dist.get_rank() == 0:
            change(pair.model)
        change(pair.twin)
    pair.check()
    pair.model = copy.deepcopy(pair.model)  # as for a moving average
    pair.check()
    weight_of(pair.model).detach().add_(dist.get_rank())
    return outcomes, outcome(pair.check)


def test_weights_and_adapters_that_one_rank_changes_are_refused(ranks):
    for outcomes, of_copy in ranks(2).run(changes_on_one_rank_first):
        for (named, _), found in zip(CHANGES, outcomes, strict=True):
            assert "different weights" in found and named in found, found
        assert "different weights" in of_copy


def different_from_the_start():
    model, twin = decoder("llama"), decoder("llama")
    model.lm_head.weight.data += dist.get_rank()
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        ringlet.enable_parallelism(model, Config(1, 2))
    refusal = outcome(model, tokens(16))
    wrapped = torch.nn.parallel.DistributedDataParallel(model)  # It sends rank 0's weights.
    optimizers = [torch.optim.SGD(x.parameters(), lr=0.01) for x in (model, twin)]
    for _ in range(10):
        for each, optimizer in zip((wrapped, twin), optimizers, strict=True):
            optimizer.zero_grad()
            each(tokens(16), labels=tokens(16)).loss.backward()
            optimizer.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    model.lm_head.weight.detach().add_(dist.get_rank())
    for _ in range(2):  # While they change on every rank, they are compared only now and then.
        if (in_training := outcome(model, tokens(16))) != "accepted":
            break
        if dist.get_rank():
            model.lm_head.weight.detach().add_(1)
    return " ".join(str(x.message) for x in said), refusal, in_training


def test_different_weights_are_reported_when_enabled_and_ddp_mends_them(ranks):
    for messages in ranks(2).run(different_from_the_start):
        assert all("different weights" in x and "lm_head.weight" in x for x in messages), messages


@torch.no_grad()
def offloaded(to_disk):
    model, cpu = transformer(), torch.device("cpu")
    expected = model(**step_input(model)).sample
    with tempfile.TemporaryDirectory() as folder:
        place = folder if to_disk else None
        model.enable_group_offload(cpu, cpu, "leaf_level", offload_to_disk_path=place)
        if to_disk:
            model.proj_out.weight.data.fill_(dist.get_rank())  # as uninitialised memory may be
        ringlet.enable_parallelism(model, Config(1, 2))
        with mock.patch("ringlet.parallel.lockstep.difference_in_weights") as comparing:
            for _ in range(2):
                torch.testing.assert_close(model(**step_input(model)).sample, expected)
                model.proj_out.weight.data = model.proj_out.weight.data.clone()
    return comparing.call_count


@pytest.mark.parametrize("to_disk", [False, True])
def test_offloading_is_no_change_of_the_weights(ranks, to_disk):
    assert ranks(2).run(offloaded, to_disk) == [0, 0]


def replaced_twice():
    pair = Pair(Config(2))
    pair.check()
    layer = pair.model.lm_head
    first = weakref.ref(layer.weight)
    for _ in range(2 * dist.get_rank()):
        layer.weight = torch.nn.Parameter(layer.weight.detach() * 2)
    return first() is None, outcome(pair.check)


def test_a_replaced_weight_is_freed_at_once_and_still_noticed(ranks):
    freed, outcomes = zip(*ranks(2).run(replaced_twice), strict=True)
    assert freed == (False, True) and all("lm_head.weight" in x for x in outcomes)
