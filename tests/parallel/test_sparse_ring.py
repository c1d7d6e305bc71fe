"""A ring under a block mask: its balance, its kernel calls, and the transfers that it spares."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ringlet
from ringlet import BlockSparseMask
from ringlet import ContextParallelConfig as Config
from ringlet.execution import transfers
from tests.support.cases import GPU, Case, noise, offsets, on
from tests.support.eight_bit import QuantizedCase
from tests.support.routing import SparseCase
from tests.support.threads import simulate

_ROWS, _COLUMNS = torch.arange(256)[:, None], torch.arange(256)
_DOCUMENT = torch.bucketize(_COLUMNS, torch.tensor([10, 30, 45, 170, 200]), right=True)
UNEVEN = {
    "documents": _DOCUMENT[:, None] == _DOCUMENT,
    "causal documents": (_DOCUMENT[:, None] == _DOCUMENT) & (_COLUMNS <= _ROWS),
    "a first frame that sees all": ((_ROWS - _COLUMNS).abs() <= 12)
    | (_ROWS < 12)
    | (_COLUMNS < 12),
}


def near(blocks, reach=1):
    return (_ROWS - _COLUMNS).abs()[:blocks, :blocks] <= reach


@pytest.mark.parametrize("name", UNEVEN)
def test_stripes_balance_an_uneven_mask(name):
    def busiest_over_mean(order):
        def work(mesh):
            rows = ringlet.Sharding(mesh, 256 * 128, order).positions[::128] // 128
            return UNEVEN[name][rows].sum().item()

        shares = simulate(work, ring=8)
        return max(shares) * 8 / sum(shares)

    assert busiest_over_mean("striped") < 1.12
    assert min(map(busiest_over_mean, ["contiguous", "zigzag"])) > 1.5


@settings(max_examples=25)
@given(st.lists(st.integers(0, 40_000), min_size=1, max_size=2), st.integers(1, 5))
def test_stripes_hold_every_token_once_and_differ_by_a_block_at_most(lengths, ranks):
    held = simulate(lambda mesh: ringlet.Sharding(mesh, lengths, "striped").positions, ring=ranks)
    assert torch.cat(held).sort().values.equal(torch.arange(sum(lengths)))
    assert max(map(len, held)) - min(map(len, held)) <= 2 * 128 * len(lengths)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True, "key_mask": noise(1, 1000) > -1},
        {"cu_seqlens_q": offsets(0, 300, 950), "window": (500, 100)},
    ],
    ids=["alone", "causal", "packed"],
)
@pytest.mark.parametrize("degrees", [(3, 1, "ring"), (2, 2, "ring"), (3, 1, "allgather")], ids=str)
@pytest.mark.parametrize("place", [on("reference"), on("hopper")])
def test_a_striped_step_is_one_call_of_our_kernels(place, degrees, options, plans):
    mask = BlockSparseMask(noise(2, 16, 8) > 0, (64, 128))
    case = Case(1000, size=16, options={"mask": mask, **options}, order="striped", **place)
    case.check(simulate(case.run, *degrees))
    assert max(len(step) for plan in plans for step in plan.calls) == 1


@pytest.mark.parametrize("place", [on("triton", torch.float16)])
def test_the_portable_kernel_reads_a_striped_table(ranks, place):
    options = {"mask": BlockSparseMask(near(4, 0) | (noise(4, 4) > 0.5)), "causal": True}
    case = Case(400, heads=1, size=16, options=options, order="striped", **place)
    case.check(ranks(2, place["device"]).run(case.run, Config(2)))


@pytest.mark.parametrize("size", [128, 192])
def test_stripes_on_a_backend_without_tables_and_inside_blocks(size):
    mask = BlockSparseMask(noise(*[-(-900 // size)] * 2) > -0.5, size)
    for backend in ("cpu", "reference"):
        case = Case(900, size=16, options={"mask": mask}, order="striped", backend=backend)
        case.check(simulate(case.run, ring=2))


def test_the_router_on_stripes():
    case = SparseCase(1500, options={"causal": True}, sparsity=0.4, order="striped")
    case.check(simulate(case.run, 2, 2)[0], case.run())


@pytest.mark.parametrize(
    ("keep", "options", "blocks_sent"),
    [
        (near(4, 0), {}, [0, 0, 0, 0]),
        (near(4), {}, [1, 2, 2, 1]),
        (near(4), {"causal": True}, [1, 1, 1, 0]),
        (torch.tensor([False, False, True, False]), {}, [0, 0, 3, 0]),
        (near(4, 2), {}, [3, 3, 3, 3]),  # Too few are left out, so they go round the ring.
    ],
)
def test_keys_go_only_to_the_ranks_that_read_them(keep, options, blocks_sent):
    def count(mesh):
        x, mask = noise(1, 64, 1, 4), BlockSparseMask(keep, 64)
        ringlet.attention(x, x, x, mask=mask, sharding=ringlet.Sharding(mesh, 256), **options)
        return mesh.ring.bytes_sent // (2 * x.nbytes)

    assert simulate(count, ring=4) == blocks_sent


@settings(max_examples=15)
@given(st.data())
def test_any_mask_with_few_transfers_matches(data):
    ring, ulysses = data.draw(st.sampled_from([(2, 1), (3, 2), (5, 1)]))
    keep = noise(2, 5, 5, seed=data.draw(st.integers(0, 99))) > data.draw(st.sampled_from([1, 2]))
    keep[:, 0, 0] = True
    case = Case(
        data.draw(st.sampled_from([257, 320])),
        size=8,
        kv_heads=data.draw(st.sampled_from([1, 2])),
        options={"mask": BlockSparseMask(keep, 64), "causal": data.draw(st.booleans())},
        dtype=torch.float64,
        order=data.draw(st.sampled_from(["contiguous", "zigzag", "striped"])),
    )
    case.check(simulate(case.run, ring, ulysses))


def _with_any_size_sent_directly(case, config):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transfers, "_LEAST_ELEMENTS", 0)
        return case.run(config)


@pytest.mark.parametrize("kind", [Case, QuantizedCase])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=GPU)])
def test_direct_transfers_between_processes(ranks, device, kind):
    place = {"device": device, "dtype": torch.bfloat16} if device == "cuda" else {}
    case = kind(500, options={"mask": BlockSparseMask(near(8), 64)}, **place)
    case.check(ranks(4, device).run(_with_any_size_sent_directly, case, Config(4)))
