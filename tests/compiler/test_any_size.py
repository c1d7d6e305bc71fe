"""After two sizes, `ringlet.compile` serves any other without compiling."""

import copy
import gc
import os
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from diffusers import FirstBlockCacheConfig
from torch._dynamo.utils import counters

import ringlet
from ringlet import ContextParallelConfig as Config
from ringlet.compiler import _compiled
from tests.compiler.test_hooked_steps import FLUX, QWEN, WAN, counting_graphs
from tests.parallel.test_even_ulysses import in_groups
from tests.support import oracle
from tests.support.cases import GPU, noise
from tests.support.denoisers import WIDTH, build, input_for
from tests.support.flux import step_input
from tests.support.fusions import noting_fusions, one_block_of_each
from tests.support.processes import Ranks
from tests.support.sparse_models import assert_same, sparse, step
from tests.support.watching import watching_attention

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WHERE_THERE_IS_A_GPU = [pytest.param(DEVICE, marks=[GPU] if DEVICE == "cuda" else [])]
# The text, and a third of the image. The second size has the first one's text, and divides evenly.
SIZES = [(8, 4), (8, 8), (13, 7), (12, 4), (21, 7), (8, 4)]


def shallow(name):
    model = build(name)
    if name == FLUX:
        del model.transformer_blocks[1], model.single_transformer_blocks[1]
    return model


def serve(name, config=None, sizes=SIZES, **options):
    """For each size, how many graphs have been compiled by its end, and those that it has run."""
    model, untouched, counts, used = shallow(name), shallow(name), [], []
    ringlet.set_attention_backend(model, "auto")
    if config:
        ringlet.enable_parallelism(model, config)
    with counting_graphs() as (made, run):
        ringlet.compile(model, **options)
        for size in sizes:
            given = input_for(name, *size)
            assert_same(step(model, given), step(untouched, given))
            assert not any(vars(x) for x in given.values() if isinstance(x, torch.Tensor))
            counts.append(len(made))
            used.append(sorted({made.index(graph) for graph in run}))
            run.clear()
    return counts, used


def test_the_first_size_keeps_its_own_graph_and_all_others_share_one():
    counts, used = serve(QWEN)
    assert counts == [1, 2, 2, 2, 2, 2]
    assert used == [[0], [1], [1], [1], [1], [0]]


@pytest.mark.parametrize(
    ("name", "config", "graphs"),
    [(FLUX, Config(2), 2), (WAN, Config(2, 2), 1), (QWEN, Config(1, 2), 1)],
)
def test_one_graph_serves_even_and_uneven_shards(ranks, name, config, graphs):
    pool = ranks(config.ring_degree * config.ulysses_degree)
    for counts, _ in pool.run(serve, name, config, dynamic=True):
        assert counts == [graphs] * len(SIZES)


def sparse_and_cached():
    model, alone = (sparse(WAN, exact_steps=0, exact_layers=0) for _ in range(2))
    ringlet.enable_parallelism(model, Config(2))
    for each in (model, alone):
        each.enable_cache(FirstBlockCacheConfig(threshold=0))
    with counting_graphs() as (made, run), watching_attention() as plans:
        ringlet.compile(model, dynamic=True)
        for text, width in [(7, 54), (9, 70), (4, 40)]:
            given = input_for(WAN, text) | {"hidden_states": noise(2, 4, 3, 10, width)}
            with model.cache_context(str(text)), alone.cache_context(str(text)):
                assert_same(step(model, given), step(alone, given))
    return len(made), len(run), sum(bool(x.options.sparsity and x.options.mesh) for x in plans)


def test_sparse_blocks_beneath_a_cache_serve_any_size(ranks):
    assert ranks(2).run(sparse_and_cached) == [(1, 6, 6)] * 2


@torch.no_grad()
def attend_at_any_length():
    def attend(q, k, v, length):
        return ringlet.attention(q, k, v, sharding=ringlet.Sharding(mesh, length.shape[0]))

    def backend(graph, inputs):
        made.append(graph)
        return graph

    compiled, made = torch.compile(attend, backend=backend, fullgraph=True), []
    for length in (10, 23, 14, 31):
        sharding, (q, k, v) = ringlet.Sharding(Config(1, 2), length), noise(3, 2, length, 12, 8)
        mesh, whole = sharding._mesh, [q, k[:, :, :6], v[:, :, :6, :4]]
        given = *(sharding.split(x, 1) for x in whole), torch.empty(length)
        out = in_groups(lambda given=given: compiled(*given))
        torch.testing.assert_close(sharding.gather(out, 1), ringlet.attention(*whole))
    torch._dynamo.reset()
    return ["attention_packed" in graph.code for graph in made]


def test_a_graph_for_any_length_still_sends_the_heads_in_groups(ranks):
    assert ranks(2).run(attend_at_any_length) == [[True, True]] * 2


def fused_at_any_size(device, config):
    exact, model = (one_block_of_each(device, x) for x in (torch.float64, torch.bfloat16))
    sizes = [(6, 9), (9, 6), (4, 4)]
    expected = [step(exact, step_input(exact, *size, batch=1)) for size in sizes]

    def errors():
        outputs = [step(model, step_input(model, *size, batch=1)) for size in sizes]
        return torch.tensor(list(map(oracle.relative_error, outputs, expected)))

    eager = errors()
    ringlet.enable_parallelism(model, config)
    with noting_fusions(device) as seen:
        ringlet.compile(model, dynamic=True)
        assert (errors() < 1.25 * eager).all()
    names = "ringlet.rope.default", "streams", "biases", "norms", "ringlet.linear_gelu.default"
    return [[counts[x] for x in (*names, "aten.cat.default")] for counts in seen]


@pytest.mark.parametrize("device", WHERE_THERE_IS_A_GPU)
def test_the_fusions_match_symbolic_sizes(ranks, device):
    """Of all concatenations, only that of the single block's input is left."""
    pytest.importorskip("triton")
    expected = [[1, 6, 6, 4, 2, 0], [1, 3, 3, 2, 1, 1]]
    assert ranks(2, device).run(fused_at_any_size, device, Config(1, 2)) == [expected] * 2


class Projecting(torch.nn.Module):
    """A block that is quick to trace, and for which Inductor has no kernel to build."""

    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x, *_):
        x = self.linear(x).unflatten(2, (3, -1))
        return ringlet.attention(x, x, x).flatten(2)


def projecting():
    model = build(WAN)
    model.blocks = torch.nn.ModuleList([Projecting()])
    return model


def test_dynamic_can_be_turned_off_and_on_again():
    model, counts = projecting(), []
    with counting_graphs() as (made, _):
        for dynamic, sides in [(False, (2, 3, 4)), (None, (4, 5, 6, 7)), (None, (8, 4))]:
            ringlet.compile(model, dynamic=dynamic)
            for side in sides:
                step(model, input_for(WAN, side=side))
            counts.append(len(made))
    assert counts == [3, 4, 4]


@pytest.mark.parametrize("dynamic", ["auto", 0])
def test_another_value_of_dynamic_is_refused(dynamic):
    model = projecting()
    with pytest.raises(TypeError, match=f"dynamic is {dynamic!r}. Pass None, True or False"):
        ringlet.compile(model, dynamic=dynamic)
    assert model._compiled_call_impl is None and "forward" not in vars(model.blocks[0])


def test_a_copy_outlives_the_model():
    model, given = projecting(), input_for(WAN)
    expected = step(model, given)
    with counting_graphs() as (_, run):
        ringlet.compile(model)
        twin, weight = copy.deepcopy(model), weakref.ref(model.blocks[0].linear.weight)
        del model
        gc.collect()
        assert weight() is None and step(twin, given).equal(expected) and run


class Centring(Projecting):
    def forward(self, hidden_states, *_):
        return hidden_states - hidden_states.mean(1, keepdim=True)


def run_a_block_that_mixes_tokens():
    model = build(WAN)
    model.blocks.append(Centring())
    with torch.compiler.set_stance("force_eager"):
        ringlet.compile(model)
        ringlet.enable_parallelism(model, Config(2))
        with pytest.raises(ringlet.UnsupportedError, match="Centring whose forward mixes tokens"):
            step(model, input_for(WAN))


def test_a_users_block_is_still_tried_once_it_is_compiled(ranks):
    ranks(2).run(run_a_block_that_mixes_tokens)


def count_cache_hits(folder, sides):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder
    model = projecting()
    ringlet.compile(model)
    for side in sides:
        step(model, input_for(WAN, side=side))
    return [counters["inductor"][f"fxgraph_cache_{x}"] for x in ("hit", "miss")]


def test_a_second_process_starts_from_the_disk_cache_whatever_its_second_size(tmp_path):
    for sides, hits_and_misses in [((2, 3, 4), [0, 2]), ((2, 7, 5), [2, 0])]:
        process = Ranks(1)
        assert process.run(count_cache_hits, str(tmp_path), sides) == [hits_and_misses]
        process.close()


def count_hits_one_rank_after_the_other(folder):
    with mock.patch.dict(os.environ):
        for turn in range(2):
            if turn == dist.get_rank():
                counters.clear()
                hits, _ = count_cache_hits(folder, (2, 4))
            dist.barrier()
    _compiled.cache_clear()
    torch._dynamo.reset()
    return hits


def test_a_rank_shares_its_fixed_graph_but_not_the_guards_of_that_for_any_size(ranks, tmp_path):
    assert ranks(2).run(count_hits_one_rank_after_the_other, str(tmp_path)) == [0, 1]


def serve_on_a_gpu(name, config):
    """The largest error over eager's, and the graphs compiled after the second size."""
    _compiled.cache_clear()
    torch._dynamo.reset()
    exact, eager, model = shallow(name).cuda(), *(shallow(name).cuda().bfloat16() for _ in range(2))
    ringlet.set_attention_backend(model, "auto")
    if config:
        ringlet.enable_parallelism(model, config)
    ringlet.compile(model)
    ratios, compiled = [], []
    for size in SIZES:
        given = on_gpu(input_for(name, *size), torch.bfloat16)
        expected = step(exact, on_gpu(given, torch.float32)).double()
        outputs = [step(model, given) for _ in range(2)]
        with watching_attention() as plans:
            assert step(model, given).equal(outputs[0]) and not plans  # It is replayed.
        errors = [oracle.relative_error(x, expected) for x in (outputs[0], step(eager, given))]
        ratios.append(errors[0] / errors[1])
        compiled.append(counters["stats"]["unique_graphs"])
    if config:
        dist.destroy_process_group()
    return max(ratios), compiled[-1] - compiled[1]


def on_gpu(given, dtype):
    def move(x):
        return x.to("cuda", dtype if x.is_floating_point() else x.dtype)

    return torch.utils._pytree.tree_map_only(torch.Tensor, move, given)


@GPU
@pytest.mark.parametrize("name", [FLUX, QWEN, WAN])
@pytest.mark.parametrize("config", [None, Config(2), Config(1, 2), Config(2, 2)], ids=str)
def test_a_new_size_is_only_captured_on_a_gpu(ranks, name, config):
    if config:
        pool = ranks(config.ring_degree * config.ulysses_degree, "cuda")
        results = pool.run(serve_on_a_gpu, name, config)
        pool.close()
    else:
        results = [serve_on_a_gpu(name, None)]
    for ratio, compiled in results:
        assert ratio < 1.25 and compiled == 0
