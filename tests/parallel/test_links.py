"""Point-to-point transfers under HCCL's rule, and the measured speed of a link."""

from types import SimpleNamespace

import pytest
import torch.distributed as dist

from ringlet.parallel import topology
from ringlet.parallel.collectives import Collectives
from ringlet.parallel.mesh import Mesh
from tests.support.cases import Case


def run_ring(case, backend):
    """The results, and the most transfers in one direction with one peer that a batch had."""
    repeats, start = [], dist.batch_isend_irecv

    def counting(operations):
        tasks = [(each.op, each.peer) for each in operations]
        repeats.append(max(map(tasks.count, tasks)))
        return start(operations)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "batch_isend_irecv", counting)
        patch.setattr(dist, "get_backend_config", lambda _: f"cpu:gloo,{backend}")
        mesh = Mesh(Collectives(dist.group.WORLD), Collectives(None), "ring", None)
        return case.run(mesh), max(repeats)


@pytest.mark.parametrize(("backend", "most"), [("npu:hccl", 1), ("cuda:nccl", 2)])
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": (7, 0)}], ids=str)
@pytest.mark.parametrize("size", [2, 4])
def test_only_hccl_gets_k_and_v_in_batches_of_their_own(ranks, size, options, backend, most):
    case = Case(queries=21, size=16, value_size=8, options=options)
    views, repeats = zip(*ranks(size).run(run_ring, case, backend), strict=True)
    case.check(views)
    assert max(repeats) == most


def measure_a_link(speed, latency):
    """On a clock that only transfers move."""
    now, start = [0.0], Collectives.start

    def timed(self, sends, receives):
        now[0] += latency + sum(x.nbytes for x, _ in sends) / speed
        return start(self, sends, receives)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Collectives, "start", timed)
        patch.setattr(topology, "time", SimpleNamespace(perf_counter=lambda: now[0]))
        patch.setattr(topology, "_measured", {})
        return topology.measure_topology().inside_node


def test_latency_is_not_taken_for_a_slow_link(ranks):
    assert ranks(2).run(measure_a_link, 5e9, 150e-6) == pytest.approx([5e9] * 2, rel=1e-3)
