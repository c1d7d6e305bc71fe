"""Each strategy between real processes: gloo on the CPU, and NCCL on one GPU."""

import itertools

import pytest
import torch

import ringlet
from ringlet import ContextParallelConfig as Config
from tests.support.cases import GPU, Case, each_option, noise, offsets, probe
from tests.support.eight_bit import Fp8Case, QuantizedCase

STRATEGIES = {
    "ring2": Config(2),
    "ring3": Config(3),
    "ring4": Config(4),
    "allgather2": Config(2, 1, "allgather"),
    "allgather3": Config(3, 1, "allgather"),
    "ulysses2": Config(1, 2),
    "ulysses3": Config(1, 3),
    "ulysses4": Config(1, 4),
    "unified": Config(2, 2),
    "unified_allgather": Config(2, 2, "allgather"),
}
EACH_STRATEGY = pytest.mark.parametrize("config", STRATEGIES.values(), ids=STRATEGIES)
ON_NCCL = ["ring2", "ring4", "allgather2", "ulysses2", "ulysses4", "unified", "unified_allgather"]


@pytest.fixture
def on_ranks(ranks):
    def run(function, config, *args, pool="cpu", **kwargs):
        size = config.ring_degree * config.ulysses_degree
        return ranks(size, pool).run(function, config, *args, **kwargs)

    return run


@pytest.mark.parametrize("order", ["contiguous", "zigzag"])
@EACH_STRATEGY
def test_every_option(on_ranks, config, order):
    for arguments in each_option(tokens=47).values():
        case = Case(**arguments, order=order)
        case.check(on_ranks(case.run, config))


@pytest.mark.parametrize("kind", [Fp8Case, QuantizedCase])
@EACH_STRATEGY
def test_eight_bits(on_ranks, config, kind):
    for option, layout in [
        ("causal", "bshd"),
        ("key_mask", "bhsd"),
        ("window", "sbhd"),
        ("packed", "bshd"),
    ]:
        case = kind(**each_option(tokens=47)[option], kv_heads=2, layout=layout, order="zigzag")
        case.check(on_ranks(case.run, config))


@pytest.mark.parametrize("strategy", ["ring3", "unified_allgather"])
def test_the_portable_kernel_at_global_positions(on_ranks, strategy):
    if torch.cuda.is_available():
        pytest.skip("Triton's interpreter is off; the NCCL tests cover this")
    for option in ("everything", "packed_cross"):
        place = {"backend": "triton", "dtype": torch.float16}
        case = Case(**each_option(tokens=47)[option], **place, order="zigzag")
        case.check(on_ranks(case.run, STRATEGIES[strategy]))


def test_the_portable_kernel_skips_keys_that_all_lie_in_earlier_sequences(on_ranks):
    if torch.cuda.is_available():
        pytest.skip("Triton's interpreter is off; the NCCL tests cover this")
    options = {"cu_seqlens_q": offsets(0, 70, 140)}
    case = Case(140, heads=1, options=options, backend="triton", dtype=torch.float16)
    case.check(on_ranks(case.run, Config(2)))


@GPU
@pytest.mark.parametrize("strategy", ON_NCCL)
def test_over_nccl(on_ranks, strategy):
    options, place = each_option(tokens=301), {"device": "cuda", "dtype": torch.bfloat16}
    for backend, option, order in [
        ("hopper", "gqa", "contiguous"),
        ("cudnn", "causal", "zigzag"),
        ("torch_flash", "window", "contiguous"),
        ("torch_efficient", "more_keys", "zigzag"),
        ("hopper", "packed", "zigzag"),
        ("hopper", "dropout", "zigzag"),
        ("triton", "packed", "zigzag"),
        ("triton", "everything", "contiguous"),
    ]:
        case = Case(**options[option], **place, backend=backend, order=order)
        case.check(on_ranks(case.run, STRATEGIES[strategy], pool="cuda"))
    for kind, option in itertools.product([Fp8Case, QuantizedCase], ["gqa", "packed"]):
        case = kind(**options[option], **place, size=128, order="zigzag", backward=False)
        case.check(on_ranks(case.run, STRATEGIES[strategy], pool="cuda"))
    case = Case(queries=3, **place, backend="triton")
    case.check(on_ranks(case.run, STRATEGIES[strategy], pool="cuda"))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("strategy", ["ring2", "ring3", "unified"])
def test_ring_backward_uses_the_right_blocks(on_ranks, strategy, causal):
    case = Case(queries=48, options={"causal": causal})
    case.check(on_ranks(case.run, STRATEGIES[strategy]))


@pytest.mark.parametrize("tokens", [10, 3, 0])
@pytest.mark.parametrize("strategy", ["ring4", "ulysses4", "unified", "unified_allgather"])
def test_uneven_and_empty_shards(on_ranks, strategy, tokens):
    case = Case(queries=tokens, dtype=torch.float64)
    case.check(on_ranks(case.run, STRATEGIES[strategy]))


@pytest.mark.parametrize(("heads", "kv_heads"), [(6, 6), (8, 2), (1, 1)])
def test_heads_that_the_degree_does_not_divide(on_ranks, heads, kv_heads):
    case = Case(heads=heads, kv_heads=kv_heads)
    case.check(on_ranks(case.run, Config(1, 4)))


def probed(config, tokens, **options):
    return probe(tokens, tokens, config=config, **options)


def test_a_window_crosses_the_edges_of_shards(on_ranks):
    weights = on_ranks(probed, Config(4), 16, causal=True, window=(3, 0))[0]
    expected = [[(i - 3 <= j <= i) / min(i + 1, 4) for j in range(16)] for i in range(16)]
    torch.testing.assert_close(weights, torch.tensor([expected] * 2))


def test_empty_rows(on_ranks):
    key_mask = torch.zeros(2, 32, dtype=torch.bool)
    key_mask[0, 16:] = True
    case = Case(queries=32, batch=2, options={"key_mask": key_mask}, through_lse=True)
    results = case.check(on_ranks(case.run, Config(4)))
    assert (results.pop("lse")[1] == -torch.inf).all()
    assert not any(x[1].any() for x in results.values())


def attend_to_joined_streams(config, case, padding):
    given, dout, _ = case.tensors(case.dtype)
    streams = [ringlet.Sharding(config, 6), ringlet.Sharding(config, 10)]

    def shard(x):
        return torch.cat(
            [s.split(part, 1) for s, part in zip(streams, x.split([6, 10], 1), strict=True)], 1
        )

    key_mask, joined = given["key_mask"], ringlet.Sharding(config, (6, 10))
    k, v = (given[name].where(key_mask[:, :, None, None], padding) for name in "kv")
    out, lse = ringlet.attention(
        *map(shard, (given["q"], k, v)), key_mask=key_mask, sharding=joined, return_lse=True
    )
    out.backward(shard(dout))
    whole = {"out": joined.gather(out.detach(), 1), "lse": joined.gather(lse.detach(), 2)}
    return whole | {f"d{name}": given[name].grad for name in "qkv"}


@pytest.mark.parametrize("strategy", ["ring2", "ulysses2"])
def test_a_mask_follows_streams_that_are_sharded_and_then_joined(on_ranks, strategy):
    case = Case(16, options={"key_mask": torch.tensor([[True] * 2 + [False] * 4 + [True] * 10])})
    first, second = (
        case.check(on_ranks(attend_to_joined_streams, STRATEGIES[strategy], case, padding))
        for padding in (5.0, torch.nan)
    )
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def dropped_with_own_generator(config):
    """The weights that forward used, and those that backward did."""
    torch.manual_seed(torch.distributed.get_rank())
    sharding = ringlet.Sharding(config, 64)
    identity = sharding.split(torch.eye(64)[None, :, None].repeat(1, 1, 2, 1), 1)
    v = identity.clone().requires_grad_()
    out = ringlet.attention(identity * 0, identity, v, dropout_p=0.5, sharding=sharding)
    out.backward(identity)
    return [sharding.gather(x, 1)[0].transpose(0, 1) for x in (out.detach(), v.grad)]


@pytest.mark.parametrize("strategy", ["ring2", "ulysses2"])
def test_ranks_agree_on_one_dropout_mask_for_both_passes(on_ranks, strategy):
    forward, backward = on_ranks(dropped_with_own_generator, STRATEGIES[strategy])[1]
    torch.testing.assert_close(backward.mT, forward)
    assert 0.45 < ((forward[0] > 0) == (forward[1] > 0)).float().mean() < 0.55
    torch.manual_seed(0)
    torch.testing.assert_close(forward, probe(64, 64, dropout_p=0.5))


@EACH_STRATEGY
def test_one_seed_gives_one_devices_dropout(on_ranks, config):
    options = {"dropout_p": 0.5, "seed": torch.tensor([7]), "heads": 3}
    sharded = on_ranks(probed, config, 61, **options)[0]
    assert (sharded > 0).equal(probe(61, 61, **options) > 0)


@pytest.mark.parametrize(
    ("backend", "device"),
    [
        ("reference", "cpu"),
        *(pytest.param(name, "cuda", marks=GPU) for name in ("triton", "hopper")),
    ],
)
def test_deterministic_ulysses_equals_one_device_bit_for_bit(on_ranks, backend, device):
    options = {"causal": True, "dropout_p": 0.1, "seed": torch.tensor([3])}
    place = {"backend": backend, "device": device, "dtype": torch.bfloat16}
    case = Case(
        333, heads=4, kv_heads=2, options=options, deterministic=True, order="zigzag", **place
    )
    sharded = case.check(on_ranks(case.run, Config(1, 4), pool=device))
    torch.testing.assert_close(sharded, case.check(), rtol=0, atol=0)


def replay_on_new_input(config):
    sharding = ringlet.Sharding(config, 500)
    whole = [noise(3, 1, 500, 4, 64, seed=seed).cuda().bfloat16() for seed in (0, 1)]
    shards = sharding.split(whole[0], 2)
    ringlet.attention(*shards, sharding=sharding)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = ringlet.attention(*shards, sharding=sharding)
    shards.copy_(sharding.split(whole[1], 2))
    graph.replay()
    return out.equal(ringlet.attention(*shards, sharding=sharding))


@GPU
@pytest.mark.parametrize("strategy", ["ring4", "unified"])
def test_collectives_replay_in_a_cuda_graph(on_ranks, strategy):
    assert all(on_ranks(replay_on_new_input, STRATEGIES[strategy], pool="cuda"))
