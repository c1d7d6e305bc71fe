"""Real ranks: processes that run functions on request, over gloo, or over NCCL on one GPU."""

import gc
import multiprocessing
import os
import pickle
import tempfile
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

from tests.support.interpreter import trim_interpreter


def preloaded():
    """A fork spares each process the imports, but mustn't follow any use of CUDA."""
    context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
    context.set_forkserver_preload(["tests.support.preload"])
    return context


def sharing_one_gpu(rank):
    """NCCL refuses two ranks on one GPU of one host, so each rank poses as a host of its own."""
    return {"NCCL_HOSTID": f"rank-{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


def collect_less():
    """The libraries' objects never die, and each full collection would visit all of them."""
    gc.freeze()
    gc.set_threshold(20_000)


def _serve(rank, size, device, store, timeout, pipe):
    collect_less()
    trim_interpreter()
    torch.set_num_threads(1)
    os.environ.update(sharing_one_gpu(rank), GLOO_SOCKET_IFNAME="lo")
    dist.init_process_group(
        "nccl" if device == "cuda" else "gloo",
        init_method=f"file://{store}",
        rank=rank,
        world_size=size,
        timeout=timedelta(seconds=timeout),
        device_id=torch.device("cuda", 0) if device == "cuda" else None,
    )
    while True:
        # Plain pickle copies tensors, where that of multiprocessing would share their memory.
        function, args, kwargs = pickle.loads(pipe.recv_bytes())
        try:
            answer = function(*args, **kwargs), None
        except BaseException:
            answer = None, traceback.format_exc()
        pipe.send_bytes(pickle.dumps(answer))


class Ranks:
    def __init__(self, size, device="cpu", timeout=120):
        context = preloaded()
        self._folder = tempfile.TemporaryDirectory()
        self._pipes, self._processes, self.closed = [], [], False
        for rank in range(size):
            ours, theirs = context.Pipe()
            arguments = (rank, size, device, f"{self._folder.name}/store", timeout, theirs)
            self._processes.append(context.Process(target=_serve, args=arguments))
            self._processes[-1].start()
            theirs.close()
            self._pipes.append(ours)

    def _answers(self, function, args, kwargs):
        """(rank, (result, traceback)), as they arrive."""
        for pipe in self._pipes:
            pipe.send_bytes(pickle.dumps((function, args, kwargs)))
        waiting = {pipe: rank for rank, pipe in enumerate(self._pipes)}
        while waiting:
            pipe = wait(waiting)[0]
            try:
                yield waiting.pop(pipe), pickle.loads(pipe.recv_bytes())
            except EOFError:
                yield self._pipes.index(pipe), (None, "died")

    def attempt(self, function, *args, **kwargs):
        """Each rank's (result, traceback)."""
        answers = dict(self._answers(function, args, kwargs))
        return [answers[rank] for rank in sorted(answers)]

    def run(self, function, *args, **kwargs):
        """Each rank's result. A failure closes the pool, whose ranks may be out of step."""
        results = {}
        try:
            for rank, (result, failure) in self._answers(function, args, kwargs):
                assert not failure, f"Rank {rank}: {failure}"
                results[rank] = result
        except BaseException:
            self.close()
            raise
        return [results[rank] for rank in sorted(results)]

    def close(self):
        self.closed = True
        for process in self._processes:
            process.kill()
            process.join()
        self._folder.cleanup()
