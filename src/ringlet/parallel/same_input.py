"""A check that all ranks were given the same input. Shards of different inputs make nonsense."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..common.memory import is_capturing
from .digests import checksum, sketch
from .mesh import Mesh

# Text encoders on different GPUs may round differently. Other noise or text differs by about 1.
_TOLERANCES = 0.02, 0.25  # of the sum of the rows, and of any one row

Digest = tuple[str, Tensor, float]  # a tensor's name, a table of fp32, and its rows' tolerance


def check_same_input(mesh: Mesh, tensors: dict[str, Tensor]) -> Tensor:
    """Raise on every rank if `tensors`, whose shapes are agreed, differ. Otherwise return 1.

    A CUDA graph can't raise, so there the result is NaN.
    """
    device = next(iter(tensors.values())).device
    return compare_digests(mesh.gather_all, digests_of(tensors), device, not is_capturing(device))


def digests_of(tensors: dict[str, Tensor]) -> list[Digest]:
    return [(name, *part) for name, x in tensors.items() if x.numel() for part in _of(name, x)]


def compare_digests(
    gather: Callable[[Tensor], Tensor], digests: list[Digest], device: torch.device, may_wait: bool
) -> Tensor:
    """Unless the host `may_wait` for the device, a difference gives NaN and raises nothing."""
    everyone = gather(torch.cat([x.flatten().to(device) for _, x, _ in digests]))
    differs = []
    for ranks, (_, own, tolerance) in zip(
        everyone.split([x.numel() for _, x, _ in digests], 1), digests, strict=True
    ):
        ranks = ranks.view(len(everyone), *own.shape)
        distances = (ranks - ranks[0]).norm(dim=2)
        differs.append((distances > tolerance * ranks[0].norm(dim=1)).any())
    if not may_wait:
        return torch.where(torch.stack(differs).any(), torch.nan, 1.0).float()
    found = zip(digests, torch.stack(differs).tolist(), strict=True)
    if culprits := {name: None for (name, _, _), is_different in found if is_different}:
        raise ValueError(
            f"Ranks were given different {' and '.join(culprits)}. Give every rank the same whole "
            "input. For noise, pass generator=torch.Generator().manual_seed(seed), with one seed. "
            "Also call torch.manual_seed(seed) on every rank: many pipelines don't hand generator "
            "to a stochastic scheduler, which then draws from torch's global one."
        )
    return torch.ones((), device=device, dtype=torch.float32)


def _of(name: str, x: Tensor) -> list[tuple[Tensor, float]]:
    """Tables of fp32, each with the relative tolerance of its rows."""
    # One hidden key is a small change to a mask's row, and no rounding explains it.
    if "mask" in name or not (x.is_floating_point() or x.is_complex()):
        x = x.squeeze()  # One expanded element has a stride of 0, and no view as bytes.
        return [(checksum(x).view(1, 1).view(torch.int16).float(), 0)]
    return list(zip(sketch(x), _TOLERANCES, strict=True))
