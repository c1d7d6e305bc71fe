"""Even Ulysses, its groups of heads, and the SMs that are left to transfers."""

import socket
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

import ringlet
from ringlet import ContextParallelConfig as Config
from ringlet.common.memory import swap_layout
from ringlet.dispatch.calls import normalize
from ringlet.dispatch.prepared import forget_prepared_calls
from ringlet.execution.overlap import head_groups
from ringlet.parallel import mesh as meshes
from ringlet.parallel.topology import grid_of
from tests.support.cases import Case, each_option, noise, on
from tests.support.threads import simulate
from tests.support.watching import watching_attention


def in_groups(function, groups=3):
    """Only long sequences would go in groups by themselves."""
    forget_prepared_calls()
    try:
        forced = mock.patch("ringlet.execution.overlap.best_groups", lambda *_: groups)
        with forced, watching_attention() as plans:
            result = function()
        assert {len(plan.head_groups) for plan in plans} == {groups}
        return result
    finally:
        forget_prepared_calls()


def run_in_groups(case):
    return in_groups(lambda: case.run(Config(1, 2)))


@pytest.mark.parametrize("option", ["full", "causal", "sinks", "key_mask", "dropout", "packed"])
@pytest.mark.parametrize("place", [on("reference"), on("hopper")])
def test_heads_in_groups_give_the_same(ranks, place, option):
    settings = each_option(tokens=301)[option] | {"heads": 12, "kv_heads": 6, "order": "zigzag"}
    if option == "sinks":
        settings["options"] = {"sinks": noise(12)}
    case = Case(**settings, **place)
    case.check(ranks(2, case.device).run(run_in_groups, case))


@pytest.mark.parametrize(("speed", "groups"), [(300e9, 1), (40e9, 3)])
def test_groups_are_used_only_where_the_link_is_slow(speed, groups):
    def count(mesh):
        mesh.ulysses_speed = speed
        x = torch.empty(1, 16896 // 8, 24, 128, device="meta", dtype=torch.bfloat16)
        options = normalize(x, x, x, sharding=ringlet.Sharding(mesh, 16896))[1]
        return head_groups(mesh, [x.shape] * 3, x.dtype, options)

    assert set(simulate(count, ulysses=8)) == {groups}


def collectives_and_copies():
    sharding = ringlet.Sharding(Config(1, 2), 64)
    q, k, v = noise(3, 1, 32, 4, 8)
    ringlet.attention(q, k, v, sharding=sharding)
    with torch.profiler.profile() as profile:
        ringlet.attention(q, k, v, sharding=sharding)
    return [x.name for x in profile.events() if x.cpu_parent is None]


def test_q_k_and_v_are_packed_once_and_travel_together(ranks):
    for names in ranks(2).run(collectives_and_copies):
        assert names.count("c10d::alltoall_base_") == 2
        assert names.count("aten::cat") == 1 and "aten::copy_" not in names


@torch.no_grad()
def compiled_in_groups(layout):
    sharding, (q, k, v) = ringlet.Sharding(Config(1, 2), 23), noise(3, 2, 23, 12, 8)
    whole = [q, k[:, :, :6], v[:, :, :6, :4]]
    shards = [swap_layout(sharding.split(x, 1), layout) for x in whole]

    def attend(*qkv):
        return ringlet.attention(*qkv, layout=layout, causal=True, sharding=sharding)

    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager", dynamic=False)
    out, eager = in_groups(lambda: (compiled(*shards), attend(*shards)))
    assert out.equal(eager) and out.stride() == eager.stride()
    return sharding.gather(swap_layout(out, layout), 1), ringlet.attention(*whole, causal=True)


@pytest.mark.parametrize("layout", ["bshd", "sbhd"])
def test_the_compiler_sees_the_pack_and_the_unpack(ranks, layout):
    for out, expected in ranks(2).run(compiled_in_groups, layout):
        torch.testing.assert_close(out, expected)


def test_a_ring_leaves_sms_free_except_in_its_last_step():
    x = noise(1, 8, 1, 4)
    with watching_attention() as plans:
        simulate(lambda mesh: ringlet.attention(x, x, x, sharding=ringlet.Sharding(mesh, 24)), 3)
    spare = [[each.call.spare_multiprocessors for [each] in plan.calls] for plan in plans]
    assert spare == [[16, 16, 0]] * 3


def on_alternating_nodes():
    config, x = Config(2, 2), noise(1, 21, 2, 8)
    with (
        mock.patch.object(socket, "gethostname", lambda: f"node {dist.get_rank() % 2}"),
        mock.patch.dict(meshes.cache_for_world(), clear=True),
    ):
        sharding = ringlet.Sharding(config, 21)
    shard = sharding.split(x, 1)
    out = ringlet.attention(shard, shard, shard, causal=True, sharding=sharding)
    torch.testing.assert_close(sharding.gather(out, 1), ringlet.attention(x, x, x, causal=True))
    return dist.get_process_group_ranks(sharding._mesh.ulysses.group)


def test_ulysses_stays_inside_a_node(ranks):
    assert ranks(4).run(on_alternating_nodes) == [[0, 2], [1, 3], [0, 2], [1, 3]]


@given(st.permutations(range(12)), st.sampled_from([1, 2, 3, 4, 6, 12]))
def test_a_grid_has_every_rank_once_and_in_the_order_of_its_groups(dealt, width):
    rows = grid_of([sorted(dealt[:6]), sorted(dealt[6:])], width)
    assert sorted(rank for row in rows for rank in row) == list(range(12))
    assert all(list(line) == sorted(line) for line in (*rows, *zip(*rows, strict=True)))
