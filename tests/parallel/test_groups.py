"""Process groups that end, or that can no longer be used."""

import gc
import os
import tempfile
from unittest import mock

import psutil
import torch
import torch.distributed as dist

import ringlet
from ringlet import ContextParallelConfig as Config
from tests.support.cases import Case
from tests.support.out_of_step import Pair, outcome
from tests.support.processes import Ranks


def leaving_unchecked_collectives():
    """As on a GPU, where the operations inside a forward have no header."""
    mesh = ringlet.Sharding(Config(2), 8)._mesh
    header, outcomes = mesh.header({}), []
    for operations in (3, 3 - dist.get_rank()):
        mesh.agreement.check(header)
        mesh.agreement.in_forward = True
        with mock.patch("ringlet.parallel.agreement.is_capturing", return_value=False):
            for _ in range(operations):
                with mesh.operation(header, torch.device("cuda")):
                    pass
        mesh.agreement.in_forward = False
        outcomes.append(outcome(Case().run, Config(2)))
    return [*outcomes, outcome(Case().run, Config(2))]


def restarts(folder):
    process, rank, held, kept = psutil.Process(), dist.get_rank(), [], []
    for number in range(4):
        dist.destroy_process_group()
        dist.init_process_group("gloo", f"file://{folder}/{number}", rank=rank, world_size=2)
        kept.append(Pair(Config(2)))  # A program may still hold the earlier models.
        kept[-1].check()
        mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
        Case().run(Config(1, 2, mesh=mesh))
        del mesh
        gc.collect()
        held.append((process.num_fds(), len(os.listdir("/proc/self/task"))))
        dist.barrier()  # A peer that went on would close a socket before this rank had counted it.
    stale = outcome(kept[0].check)
    ringlet.enable_parallelism(kept[0].model, Config(2))
    kept[0].check()
    return held, stale


def test_unmatched_collectives_are_refused_for_good_and_a_new_group_leaks_nothing():
    pool = Ranks(2)
    try:
        with tempfile.TemporaryDirectory() as folder:
            for held, stale in pool.run(restarts, folder):
                assert held[1] == held[-1]
                assert "has been destroyed" in stale and "enable_parallelism, again" in stale
            for first, *later in pool.run(leaving_unchecked_collectives):
                assert first == "accepted"
                assert all("would mix up the data of two calls" in x for x in later)
    finally:
        pool.close()
