"""A VAE that is shared among real ranks gives what one process does."""

import contextlib
import copy
import logging
from unittest import mock

import accelerate
import diffusers
import peft
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import ringlet
from ringlet import ContextParallelConfig, ParallelConfig
from ringlet.diffusers.vae.rows import Rows
from tests.support import oracle, vaes
from tests.support.cases import noise

KL = "FLUX.1 and SD3"
SHARED = ParallelConfig(parallel_vae=True)


@contextlib.contextmanager
def watching():
    """What Ringlet warns of, and the number of halo exchanges."""
    log = logging.getLogger("ringlet")
    with (
        mock.patch.object(log, "warning") as warning,
        mock.patch.object(Rows, "fill_halos", autospec=True, side_effect=Rows.fill_halos) as halos,
    ):
        yield lambda: ([call.args[0] for call in warning.call_args_list], halos.call_count)


def compare(vae, job, config=SHARED):
    """The largest relative error, the warnings, and the number of halo exchanges."""
    expected = job(vae)
    with watching() as seen:
        ringlet.enable_parallelism(vae, config)
        found = job(vae)
    ringlet.disable_parallelism(vae)
    assert [x.shape for x in found] == [x.shape for x in expected]
    return max(map(oracle.relative_error, found, expected)), *seen()


def round_trips(names, rows):
    return {
        name: compare(
            vaes.build(name), lambda vae, n=name: vaes.round_trip(vae, vaes.picture(n, rows))
        )
        for name in names
    }


def assert_shared(results):
    for of_rank in results:
        for name, (error, warnings, halos) in of_rank.items():
            assert error < 1e-5 and halos and not warnings, (name, error, halos, warnings)


@pytest.mark.parametrize("size", [2, 3, 4])
def test_each_family_matches_one_process(ranks, size):
    # Every family runs on 3 ranks. On 4, LTX-2's reflected padding leaves two ranks spare.
    names = vaes.AVAILABLE if size == 3 else vaes.AVAILABLE[size // 4 :: 2]
    assert_shared(ranks(size).run(round_trips, names, 7 if size == 3 else 5))


def test_shards_may_be_thinner_than_their_halos(ranks):
    assert_shared(ranks(4).run(round_trips, [KL, "Wan 2.1"], 3))


@settings(max_examples=6)
@given(st.integers(2, 4), st.integers(2, 11), st.integers(1, 5), st.integers(1, 2))
def test_any_size_matches(ranks, size, rows, columns, batch):
    assert_shared(ranks(size).run(at_size, rows, columns, batch))


def at_size(*sizes):
    x = vaes.picture(KL, *sizes)
    return {sizes: compare(vaes.build(KL), lambda vae: vaes.round_trip(vae, x))}


def two_tone_errors(offset, dtype):
    """For each row of pixels, in one process and shared, against float64."""
    z = 0.1 * noise(1, 4, 13, 8) + torch.where(torch.arange(13) < 6, 3.0, -3.0)[:, None] + offset
    vae, z = vaes.build(KL).to(dtype), z.to(dtype)
    exact = copy.deepcopy(vae).double().decode(z.double()).sample
    alone = vae.decode(z).sample
    ringlet.enable_parallelism(vae, ContextParallelConfig(ring_degree=dist.get_world_size()))
    errors = [x.double() - exact for x in (alone, vae.decode(z).sample)]
    return [(x.square().sum((0, 1, 3)) / exact.square().sum((0, 1, 3))).sqrt() for x in errors]


@pytest.mark.parametrize("size", [2, 3])
def test_shards_do_not_differ_in_colour(ranks, size):
    for _, shared in ranks(size).run(two_tone_errors, 0, torch.float32):
        assert shared.max() < 1e-5
    for alone, shared in ranks(size).run(two_tone_errors, 100, torch.bfloat16):
        assert shared.max() < 2 * alone.max() + torch.finfo(torch.bfloat16).eps


def tiled(vae):
    vae.enable_tiling()
    vae.enable_slicing()
    vae.tile_sample_min_size, vae.tile_latent_min_size = 16, 4


def seamless(vae):
    for layer in vae.modules():
        if isinstance(layer, nn.Conv2d):
            layer.padding_mode = "circular"


def with_lora(vae):
    targets = ["conv1", "conv", "to_k"]
    vae.add_adapter(peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False))
    vae.requires_grad_(False)


def offloaded_by_layer(vae):
    cpu = torch.device("cpu")
    diffusers.hooks.apply_group_offloading(vae, cpu, cpu, offload_type="leaf_level")


def wide_kernel(vae):
    vae.decoder.conv_in = nn.Conv2d(4, 8, 3, padding=2, dilation=2).requires_grad_(False)


def whole_hook(vae):
    vae.decoder.register_forward_hook(lambda _, __, out: out - out.mean())


SERVED = [
    tiled,
    seamless,
    with_lora,
    offloaded_by_layer,
    wide_kernel,
    whole_hook,
    lambda vae: accelerate.cpu_offload(vae, "cpu"),
    lambda vae: vae.fuse_qkv_projections(),
    lambda vae: vae.to(memory_format=torch.channels_last),
    lambda vae: vae.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32),
]


class Centre(nn.Module):
    def forward(self, x):
        return x - x.mean()


class Decoder(diffusers.models.autoencoders.vae.Decoder):
    def forward(self, *args):
        return super().forward(*args).flip(-2)


class Flip(diffusers.hooks.ModelHook):
    def post_forward(self, module, output):
        return output.flip(-2)


def meddle_on_one_shard(_, args, out):
    if out.shape[-2] != 3:
        out.mul_(2)


def in_decoder(name, layer):
    return lambda vae: setattr(vae.decoder, name, layer.requires_grad_(False))


def registry(layer):
    return diffusers.hooks.HookRegistry.check_if_exists_or_initialize(layer)


def whole():
    """Each change to the decoder, by the words that its warning must have."""
    bilinear = nn.Upsample(scale_factor=2, mode="bilinear")
    return {
        "conv_act is a Centre": in_decoder("conv_act", Centre()),
        "decoder is a Decoder": lambda vae: setattr(vae.decoder, "__class__", Decoder),
        "interpolates": in_decoder("conv_act", bilinear),
        "padding": in_decoder("conv_out", nn.Conv2d(4, 3, 3)),
        "dropout": in_decoder("conv_act", nn.Dropout(0.5)),
        "replaced forward": lambda vae: setattr(vae.decoder.conv_act, "forward", Centre().forward),
        "does more than move": lambda vae: registry(vae.decoder.conv_in).register_hook(Flip(), "f"),
        "AttnProcessor in place": lambda vae: vae.set_default_attn_processor(),
        "changes that layer's": lambda vae: vae.decoder.conv_in.register_forward_hook(
            meddle_on_one_shard
        ),
        "gradients are on": lambda vae: vae.requires_grad_(True),
    }


def changed_later(change, calls=1):
    """The change comes after `enable_parallelism`, and before the first call."""
    results, x = [], vaes.picture(KL, 7, 3, batch=2)
    for is_shared in (False, True):
        vae = vaes.build(KL)
        if is_shared:
            ringlet.enable_parallelism(vae, SHARED)
        with torch.random.fork_rng([]):
            change(vae)
        with watching() as seen:
            results.append([vaes.round_trip(vae, x)[1].detach() for _ in range(calls)])
    return max(map(oracle.relative_error, results[1], results[0])), *seen()


def serve_all():
    with torch.no_grad():
        return {n: changed_later(change) for n, change in enumerate(SERVED)}


def test_what_users_do_to_a_vae_is_served(ranks):
    assert_shared(ranks(2).run(serve_all))


def run_all_whole():
    torch.manual_seed(0)
    return {words: changed_later(change, calls=2) for words, change in whole().items()}


def test_a_vae_with_something_unknown_runs_whole_and_says_why(ranks):
    for results in ranks(2).run(run_all_whole):
        for words, (error, warnings, _) in results.items():
            assert error < 1e-5, words
            [warning] = [x for x in warnings if "decoder runs whole" in x]
            assert words in warning


def other_calls():
    vae, rows = vaes.build(KL), []
    results = {"odd": compare(vae, lambda x: [x.encode(noise(1, 3, 30, 8)).latent_dist.mean])}
    tiny = diffusers.AutoencoderTiny(num_encoder_blocks=(1,) * 4, num_decoder_blocks=(1,) * 4)
    with torch.no_grad():
        results["unknown"] = compare(tiny, lambda x: [x.decode(noise(1, 4, 3, 2)).sample])
    vae.decoder.conv_out.register_forward_pre_hook(lambda _, args: rows.append(args[0].shape[-2]))
    z = noise(1, 4, 5, 2)
    results["observed"] = compare(vae, lambda x: x.decode(z=z, return_dict=False))
    with (
        mock.patch.object(F, "scaled_dot_product_attention", ringlet.scaled_dot_product_attention),
        torch.inference_mode(),
    ):
        results["drop-in"] = compare(vae, lambda x: [copy.deepcopy(x).decode(z).sample])
    return results, rows[:2], {"encode", "decode"} & set(vars(vae))


def test_odd_heights_unknown_vaes_observers_and_copies(ranks):
    for rank, (results, rows, left) in enumerate(ranks(2).run(other_calls)):
        for name, words in {"odd": "multiple of 4", "unknown": "DecoderTiny"}.items():
            error, warnings, halos = results.pop(name)
            assert error == 0 and not halos and words in warnings[-1]
        assert_shared([results])
        assert rows == [20, [8, 12][rank]] and not left


def verified_without_an_encoder():
    vae, z = vaes.build(KL), noise(1, 4, 5, 2)
    ringlet.enable_parallelism(vae, SHARED)
    with watching() as seen:
        difference = ringlet.verify(vae, vaes.picture(KL, 5))
    ringlet.disable_parallelism(vae)
    vae.encoder = None
    return difference, seen()[1], compare(vae, lambda x: [x.decode(z).sample])


def test_it_can_be_verified_and_needs_no_encoder(ranks):
    for difference, halos, decoded in ranks(2).run(verified_without_an_encoder):
        assert difference and difference.relative > 0 and halos
        assert_shared([{"": decoded}])


def out_of_step():
    vae, z, rank = vaes.build(KL), noise(1, 4, 5, 2), dist.get_rank()
    expected, messages = vae.decode(z).sample, []
    ringlet.enable_parallelism(vae, SHARED)

    for wrong in (z + rank, z[..., rank:, :]):
        with pytest.raises(ValueError) as caught:
            vae.decode(wrong)
        messages.append(str(caught.value))
    last = vae.decoder.conv_out
    broken = mock.patch.object(last, "groups", 1 + rank)
    with broken, pytest.raises(RuntimeError, match="groups"):
        vae.decode(z)
    return messages, oracle.relative_error(vae.decode(z).sample, expected)


def test_ranks_that_differ_are_refused_and_the_next_call_works(ranks):
    for (values, shapes), error in ranks(2).run(out_of_step):
        assert "different input 1 to the VAE's decode" in values and "disagree" in shapes
        assert error < 1e-5


def beside_data_parallelism():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "ring"))
    x = vaes.picture(KL, 5) + mesh.get_coordinate()[0]
    config = ContextParallelConfig(ring_degree=2, mesh=mesh)
    return {"": compare(vaes.build(KL), lambda vae: vaes.round_trip(vae, x), config)}


def test_each_group_of_a_mesh_has_its_own_picture(ranks):
    assert_shared(ranks(4).run(beside_data_parallelism))


def traced_whole():
    torch.manual_seed(0)
    vae = diffusers.AutoencoderKL(block_out_channels=(4,), norm_num_groups=2).requires_grad_(False)
    z = noise(1, 4, 5, 2)
    expected, operations = vae.decode(z).sample, set()

    def backend(graph, inputs):
        operations.update(str(node.target) for node in graph.graph.nodes)
        return graph.forward

    ringlet.enable_parallelism(vae, SHARED)
    vae.decode = torch.compile(vae.decode, fullgraph=True, backend=backend)
    shared = vae.decode(z).sample
    ringlet.disable_parallelism(vae)
    alone = vae.decode(z).sample if dist.get_rank() else expected
    return max(oracle.relative_error(x, expected) for x in (shared, alone)), operations


def test_decode_compiles_as_one_graph(ranks):
    for error, operations in ranks(2).run(traced_whole):
        assert error < 1e-5 and "ringlet.halos.default" in operations


def traced_with_a_hook(hook_first):
    torch.manual_seed(0)
    vae = diffusers.AutoencoderKL(block_out_channels=(4,), norm_num_groups=2).requires_grad_(False)
    z, plain = noise(1, 4, 5, 2), copy.deepcopy(vae)

    def add_hooks(vae):
        vae.decoder.register_forward_pre_hook(lambda _, args: args[0].flip(-2))
        whole_hook(vae)

    add_hooks(plain)
    steps = [add_hooks, lambda vae: ringlet.enable_parallelism(vae, SHARED)]
    for step in steps if hook_first else steps[::-1]:
        step(vae)
    calls = vae.decode, torch.compile(vae.decode, fullgraph=True, backend="eager")
    return max(oracle.relative_error(call(z).sample, plain.decode(z).sample) for call in calls)


@pytest.mark.parametrize("hook_first", [False, True])
def test_decode_compiles_with_a_users_hooks(ranks, hook_first):
    assert max(ranks(2).run(traced_with_a_hook, hook_first)) < 1e-5
