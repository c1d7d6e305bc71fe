"""Hooks, wrappers and adapters on a parallel decoder, against the same in one process."""

import copy
import functools

import accelerate.hooks
import peft
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers.integrations.neftune import activate_neftune

import ringlet
from ringlet import ContextParallelConfig as Config
from tests.support import oracle
from tests.support.decoders import batch, decoder, step
from tests.sweeps import peft_methods

MLP, ATTENTION = "model.layers.0.mlp", "model.layers.1.self_attn"


def centred(x):
    return x - x.mean(1, keepdim=True)


def after(path, function):
    def hook(module, args, output):
        return function(output)

    return lambda model: model.get_submodule(path).register_forward_hook(hook)


def before(path, name, function):
    def hook(module, args, kwargs):
        kwargs[name] = function(kwargs[name])

    return lambda model: model.get_submodule(path).register_forward_pre_hook(hook, with_kwargs=True)


def replacing(path, wrap):
    return lambda model: model.set_submodule(path, wrap(model.get_submodule(path)))


def steer_at(position):
    def hook(module, args, output):
        if output.shape[1] > position:
            output[:, position] += 1

    return lambda model: model.get_submodule(MLP).register_forward_hook(hook)


def on_every_module(function):
    def hook(module, args, output):
        return function(output) if type(module).__name__ == "LlamaMLP" else None

    return lambda model: nn.modules.module.register_module_forward_hook(hook)


class Adapter(nn.Module):
    """It starts as nothing, as adapters do."""

    def __init__(self, function, layer):
        super().__init__()
        self.function, self.layer, self.gate = function, layer, nn.Parameter(torch.zeros(48))

    def forward(self, x):
        return self.layer(x) + self.gate * self.function(x)


class CentringHook(accelerate.hooks.ModelHook):
    def post_forward(self, module, output):
        return centred(output)


def through_accelerate(hook):
    return lambda model: accelerate.hooks.add_hook_to_module(model.get_submodule(MLP), hook)


def patch_forward(model):
    mlp = model.get_submodule(MLP)
    mlp.forward = functools.wraps(mlp.forward)(lambda x: centred(type(mlp).forward(mlp, x)))


def without_head_1(dim):
    return lambda x: x.index_fill(dim, torch.tensor(1), 0)


def with_router(function):
    return after(f"{MLP}.gate", lambda x: (x[0], function(x[1]), x[2]))


# A name with a colon gives the family.
WORKING = {
    "steering": after(MLP, lambda x: x + torch.linspace(0, 1, 48)),
    "an argument": before(ATTENTION, "hidden_states", lambda x: x.tanh()),
    "embedding": after("model.embed_tokens", lambda x: x * 2),
    "head": after("lm_head", lambda x: x.log_softmax(2)),
    "the decoder's input": before("model", "input_ids", lambda x: x.flip(1)),
    "the model's input": before("", "input_ids", lambda x: x.roll(1, 1)),
    "global": on_every_module(torch.tanh),
    "qwen3: heads": after(f"{ATTENTION}.q_norm", without_head_1(2)),
    "gemma3_text: heads": after(f"{ATTENTION}.q_norm", without_head_1(1)),
    "mixtral: router": with_router(torch.sqrt),
    "own module": replacing(MLP, functools.partial(Adapter, torch.sin)),
    "checkpoint wrapper": replacing("model.layers.0", checkpoint_wrapper),
    "parametrization": replacing(f"{MLP}.up_proj", nn.utils.parametrizations.weight_norm),
    "accelerate": through_accelerate(accelerate.hooks.AlignDevicesHook("cpu")),
    "NEFTune": lambda model: activate_neftune(model, 5.0),
}
REFUSED = {
    "mean": after(MLP, centred),
    "length": before(ATTENTION, "hidden_states", lambda x: x / x.shape[1]),
    "noise": after(MLP, lambda x: x + torch.randn_like(x)),
    "a position in each shard": steer_at(2),
    "a position beyond the shards": steer_at(20),
    "ids": lambda model: model.model.embed_tokens.register_forward_pre_hook(
        lambda _, args: args[0].flip(1)
    ),
    "head": after("lm_head", centred),
    "the decoder's output": after("model", lambda x: type(x)(centred(x[0]))),
    "gradient": lambda model: model.get_submodule(MLP).register_full_backward_pre_hook(
        lambda _, gradients: (centred(gradients[0]),)
    ),
    "global": on_every_module(centred),
    "qwen3: tokens": after(f"{ATTENTION}.q_norm", without_head_1(1)),
    "gemma3_text: tokens": after(f"{ATTENTION}.q_norm", without_head_1(2)),
    "mixtral: router": with_router(lambda x: x / x.sum(0)),
    "own module": replacing(MLP, functools.partial(Adapter, centred)),
    "patched forward": patch_forward,
    "accelerate": through_accelerate(CentringHook()),
}


def model_for(name):
    return decoder(name.partition(":")[0] if ":" in name else "llama").train()


def averaged(results):
    dist.all_reduce(results[2].div_(dist.get_world_size()))
    return results


def working_steps(config=None):
    results = {}
    for name, attach in WORKING.items():
        model = model_for(name)
        if config:
            ringlet.enable_parallelism(model, config)
            model(**batch("plain")[0])  # Attaching comes later, and must be noticed.
        handle = attach(model)
        torch.manual_seed(3)
        results[name] = (averaged if config else tuple)(step(model, *batch("padded")))
        if name == "global":
            handle.remove()
    return results


def test_what_treats_each_token_alone_matches(ranks):
    expected = working_steps()
    for results in ranks(2).run(working_steps, Config(2)):
        for name in WORKING:
            errors = map(oracle.relative_error, results[name], expected[name])
            assert max(errors) < 1e-5, name


def refusals():
    accepted = []
    for name, attach in REFUSED.items():
        model, untouched = model_for(name), model_for(name)
        handle = attach(model)
        ringlet.enable_parallelism(model, Config(1, 2))
        try:
            step(model, *batch("plain"))
            accepted.append(name)
        except ringlet.UnsupportedError as error:
            assert "Remove it, or call ringlet.disable_parallelism" in str(error)
        if hasattr(handle, "remove"):
            handle.remove()
        else:
            ringlet.disable_parallelism(model)
            attach(untouched)
        with torch.no_grad():
            logits = [x(**batch("plain")[0]).logits for x in (model, untouched)]
        assert oracle.relative_error(*logits) < 1e-5, name
    return accepted


def test_what_does_not_is_refused_and_the_advice_works(ranks):
    assert ranks(2).run(refusals) == [[], []]


def hooks_with_records(path):
    model, given, lengths = decoder("llama"), batch("plain")[0], []

    def observe(module, args, output):
        with open(path, "a") as file:
            file.write(f"{output.shape[1]} ")

    def steer(module, args, output):
        lengths.append(output.shape[1])
        return output * len(lengths)

    def steer_later(module, args, output):
        if len(lengths) > 2:
            output[:, -1] = 0

    ringlet.enable_parallelism(model, Config(2))
    mlp = model.get_submodule(MLP)
    hooks = [observe, steer] if dist.get_rank() == 0 else [steer]
    for hook in [*hooks, steer_later]:
        mlp.register_forward_hook(hook)
    with torch.inference_mode():
        model(**given), model(**given)
        with pytest.raises(ringlet.UnsupportedError, match=f"steer_later on {MLP} mixes"):
            model(**given)
        with pytest.warns(UserWarning, match="runs whole"):  # So any hook is right.
            model(given["input_ids"], use_cache=True)
    ringlet.disable_parallelism(model)
    assert list(mlp._forward_hooks.values()) == [*hooks, steer_later]
    return lengths


def test_records_are_of_real_calls_only(ranks, tmp_path):
    first, second = ranks(2).run(hooks_with_records, tmp_path / "log")
    assert sorted([first, second]) == [[11, 11, 11, 23], [12, 12, 12, 23]]
    assert (tmp_path / "log").read_text().split() == list(map(str, first))


def compiled_with_hooks():
    model, untouched, given = decoder("llama"), decoder("llama"), batch("plain")[0]
    ringlet.enable_parallelism(model, Config(2))
    for each in (model, untouched):
        each.config.num_hidden_layers = 1
        WORKING["steering"](each)
    with torch.no_grad():
        logits = torch.compile(model, fullgraph=True, backend="eager")(**given).logits
        assert oracle.relative_error(logits, untouched(**given).logits) < 1e-5
        model = copy.deepcopy(model)
        REFUSED["mean"](model)
        torch.compiler.reset()
        with pytest.raises(Exception, match="mixes tokens"):
            torch.compile(model, fullgraph=True, backend="eager")(**given)


def test_hooks_are_tried_while_compiling(ranks):
    assert ranks(2).run(compiled_with_hooks) == [None, None]


def wrapped_step(wrapper=None):
    model, ids = decoder("llama").train(), batch("plain")[0]["input_ids"]
    WORKING["steering"](model)
    run = model
    if wrapper:
        ringlet.enable_parallelism(model, Config(2))
    if wrapper == "DDP":
        run = nn.parallel.DistributedDataParallel(model)
    elif wrapper == "FSDP2":
        mesh = init_device_mesh("cpu", (2,))
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
    run(ids, labels=ids).loss.backward()
    gradients = [x.grad.full_tensor() if wrapper == "FSDP2" else x.grad for x in model.parameters()]
    return torch.cat([x.flatten() for x in gradients])


@pytest.mark.parametrize("wrapper", ["DDP", "FSDP2"])
def test_wrappers_that_average_the_gradients(ranks, wrapper):
    for gradients in ranks(2).run(wrapped_step, wrapper):
        assert oracle.relative_error(gradients, wrapped_step()) < 1e-5


SAMPLE = {
    "loha": "matches",
    "prompt_tuning": "matches",
    "prefix_tuning": "matches unsharded",
    "lora+activated": "refused",
    "lily": "refused",
}


@pytest.mark.parametrize("method", SAMPLE)
def test_a_sample_of_the_peft_sweep(ranks, method):
    for verdict, reason in ranks(2).run(peft_methods.judge, method):
        assert verdict == SAMPLE[method], reason


def switching_adapters():
    model, given = peft_methods.adapted("lora"), batch("plain")[0]
    ringlet.enable_parallelism(model, Config(2))
    expected = model(**given).logits
    activated = peft.LoraConfig(alora_invocation_tokens=[3], task_type="CAUSAL_LM")
    model.add_adapter("activated", activated)
    assert model(**given).logits.equal(expected)  # It isn't in use yet.
    model.set_adapter("activated")
    with pytest.raises(ringlet.UnsupportedError, match=r"activated LoRA.*such as plain LoRA"):
        model(**given)
    model.set_adapter("default")
    return model(**given).logits.equal(expected)


def test_an_adapter_is_refused_only_while_in_use(ranks):
    assert all(ranks(2).run(switching_adapters))
