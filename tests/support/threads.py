"""Simulated ranks, for degrees beyond what processes allow: threads that pass tensors in queues."""

import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from ringlet.parallel.mesh import Mesh

running = threading.Semaphore(10**6)  # A rank holds it, except while it waits for a peer.


class QueueCollectives:
    """Does what `Collectives` does. Like NCCL, it matches messages by their order alone."""

    group = None

    def __init__(self, rank, queues):
        self.rank, self.size, self._queues = rank, len(queues), queues
        self.bytes_sent = 0

    def _send(self, x, peer):
        assert x.is_contiguous()
        self.bytes_sent += x.nbytes
        self._queues[self.rank][peer].put(x.detach().clone())

    def _receive(self, peer):
        running.release()
        try:
            arrived = self._queues[peer][self.rank].get(timeout=120)
        finally:
            running.acquire()
        if isinstance(arrived, Exception):
            raise arrived
        return arrived

    def all_to_all(self, flat, sent, received):
        for peer, part in enumerate(flat.split(sent)):
            self._send(part, peer)
        parts = [self._receive(peer) for peer in range(self.size)]
        assert [len(part) for part in parts] == received
        return torch.cat(parts)

    def start_all_to_all(self, flat, sent, received):
        result = self.all_to_all(flat, sent, received)
        return lambda: result

    def all_gather(self, x):
        for peer in range(self.size):
            self._send(x, peer)
        return torch.stack([self._receive(peer) for peer in range(self.size)])

    def start(self, sends, receives):
        for x, peer in sends:
            self._send(x, peer)
        for x, _ in receives:  # Reading it before `finish` must show.
            x.fill_(torch.nan if x.is_floating_point() else -1)

        def finish():
            for x, peer in receives:
                arrived = self._receive(peer)
                assert (arrived.shape, arrived.dtype) == (x.shape, x.dtype)
                x.copy_(arrived)

        return finish


class QueueMesh(Mesh):
    def connect(self, device, overlaps_ulysses):
        """Queues need no connecting."""


def simulate(function, ring=1, ulysses=1, rotate_method="ring"):
    """Call `function(mesh)` on every rank. A mesh serves wherever a config does."""

    def network(size):
        return [[queue.SimpleQueue() for _ in range(size)] for _ in range(size)]

    rings, groups = [network(ring) for _ in range(ulysses)], [network(ulysses) for _ in range(ring)]
    meshes = [
        QueueMesh(
            QueueCollectives(r, rings[u]), QueueCollectives(u, groups[r]), rotate_method, None
        )
        for r in range(ring)
        for u in range(ulysses)
    ]

    lines = [line for grid in rings + groups for row in grid for line in row]

    def run(mesh):
        # Autograd's one thread for each GPU would run the ranks in turn, and so deadlock.
        try:
            with running, torch.autograd.set_multithreading_enabled(False):
                return function(mesh)
        except Exception as error:  # Its peers would wait for it.
            for line in lines:
                line.put(error)
            raise

    with ThreadPoolExecutor(len(meshes)) as threads:
        results = list(threads.map(run, meshes))
    assert all(line.empty() for line in lines)
    return results
