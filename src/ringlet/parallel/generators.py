"""Giving a mesh's ranks the random numbers of its first."""

import random
from typing import Any

import torch
import torch.distributed as dist

from .mesh import Mesh


def from_first_rank(mesh: Mesh, value: Any) -> Any:
    """Every rank must call it."""
    box = [value]
    for collectives in (mesh.ring, mesh.ulysses):
        if collectives.size > 1:
            dist.broadcast_object_list(box, group=collectives.group, group_src=0)
    return box[0]


def follow_first_rank(mesh: Mesh) -> None:
    """Set the host's generators: those of Python, NumPy and torch."""
    import numpy  # Only trainers call this, and transformers needs it.

    ours = random.getstate(), numpy.random.get_state(), torch.get_rng_state()
    of_python, of_numpy, of_torch = from_first_rank(mesh, ours)
    random.setstate(of_python)
    numpy.random.set_state(of_numpy)
    torch.set_rng_state(of_torch)
