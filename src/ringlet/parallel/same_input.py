"""A check that all ranks were given the same input. Shards of different inputs make nonsense."""

import torch
from torch import Tensor

from ..common.memory import is_capturing
from .mesh import MESHES, Mesh

# Text encoders on different GPUs may round differently. Other noise or text differs by about 1.
_TOLERANCE = 0.02


def check_same_input(mesh: Mesh, tensors: dict[str, Tensor]) -> Tensor:
    """Raise on every rank if `tensors` differ between them, and otherwise return 1.

    A CUDA graph can't raise, so there the result is NaN. Multiply some input by it, which also
    keeps the compiler from dropping the check.
    """
    return _verdict([x.detach() for x in tensors.values()], ",".join(tensors), mesh.name)


def _digest(x: Tensor) -> Tensor:
    if x.dim() <= 2 and not x.is_floating_point():  # Token ids must be the same, one by one.
        return x.flatten().float()
    x = torch.view_as_real(x) if x.is_complex() else x
    return torch.atleast_2d(x).flatten(0, -2).sum(0, dtype=torch.float32)


@torch.library.custom_op("ringlet::same_input", mutates_args=())
def _verdict(tensors: list[Tensor], names: str, mesh_name: str) -> Tensor:
    mesh, device = MESHES[mesh_name], tensors[0].device
    named = dict(zip(names.split(","), tensors, strict=True))
    shapes = {name: (list(x.shape), x.dtype) for name, x in named.items()}
    mesh.agree({"operation": "a model's forward", "the inputs": names, **shapes})
    if not mesh.has_peers:
        return torch.ones((), device=device)

    digests = [_digest(x) for x in tensors]
    everyone = mesh.gather_all(torch.cat([digest.to(device) for digest in digests]))
    tolerances = [_TOLERANCE * (x.is_floating_point() or x.is_complex()) for x in tensors]
    by_tensor = everyone.split([len(digest) for digest in digests], 1)
    differs = torch.stack(
        [
            (ranks - ranks[0]).norm(dim=1).max() > tolerance * ranks[0].norm()
            for ranks, tolerance in zip(by_tensor, tolerances, strict=True)
        ]
    )
    if is_capturing(device):
        return torch.where(differs.any(), torch.nan, 1.0).float()
    if culprits := [name for name, bad in zip(named, differs.tolist(), strict=True) if bad]:
        raise ValueError(
            f"Ranks were given different {' and '.join(culprits)}. Give every rank the same whole "
            "input. For noise, pass generator=torch.Generator().manual_seed(seed), with one seed."
        )
    return torch.ones((), device=device, dtype=torch.float32)


@_verdict.register_fake
def _(tensors: list[Tensor], names: str, mesh_name: str) -> Tensor:
    return tensors[0].new_empty((), dtype=torch.float32)
