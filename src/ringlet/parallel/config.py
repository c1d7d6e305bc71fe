"""How many ranks share a sequence, and by which strategy."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import torch.distributed as dist

from .cost import Work, cheapest
from .topology import measure_topology

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


@dataclass(frozen=True)
class ContextParallelConfig:
    """`ring_degree * ulysses_degree` ranks share each sequence.

    `rotate_method` is "ring" (K and V pass from rank to rank) or "allgather". `mesh` names the
    ranks when they aren't the whole world: it has the dimensions "ring" and "ulysses", or only one
    dimension if one degree is 1.
    """

    ring_degree: int = 1
    ulysses_degree: int = 1
    rotate_method: str = "ring"
    mesh: "DeviceMesh | None" = None
    # diffusers' switches. Ringlet always behaves as if they were on.
    convert_to_fp32: bool = True
    ulysses_anything: bool = True
    ring_anything: bool = True

    # diffusers' `from_pretrained` reads this from whichever config it is given.
    tensor_parallel_config: ClassVar[None] = None

    def __post_init__(self) -> None:
        for name in ("ring_degree", "ulysses_degree"):
            degree = getattr(self, name)
            if degree is None:  # diffusers' default
                object.__setattr__(self, name, 1)
            elif not isinstance(degree, int) or isinstance(degree, bool):
                raise TypeError(f"{name} is {degree!r}. Pass a number of ranks, as an int.")
            elif degree < 1:
                raise ValueError(f"{name} is {degree}. Pass 1 to leave it off, or more.")
        if self.rotate_method not in ("ring", "allgather"):
            raise ValueError(f"rotate_method is {self.rotate_method!r}. Use 'ring' or 'allgather'.")
        if self.mesh is not None and not hasattr(self.mesh, "mesh_dim_names"):
            raise TypeError(f"mesh is {self.mesh!r}. Pass a torch.distributed DeviceMesh.")

    @classmethod
    def auto(
        cls,
        *,
        heads: int | None = None,
        kv_heads: int | None = None,
        head_size: int = 128,
        tokens: int = 16384,
        batch: int = 1,
        causal: bool = False,
        window: int | None = None,
    ) -> "ContextParallelConfig":
        """The degrees over the whole world that are projected fastest. Call it on every rank.

        Its first call measures the links. `window` is how many earlier keys a query sees. With no
        `heads`, the ranks are taken to divide them.
        """
        ranks = dist.get_world_size() if dist.is_initialized() else 1
        heads = 4 * ranks if heads is None else heads
        kv_heads = heads if kv_heads is None else kv_heads
        shape: dict[str, Any] = {"head_size": head_size, "tokens": tokens, "batch": batch}
        work = Work(heads=heads, kv_heads=kv_heads, causal=causal, window=window, **shape)
        return cls(*cheapest(work, ranks, measure_topology())) if ranks > 1 else cls()


@dataclass(frozen=True)
class ParallelConfig:
    """diffusers' wrapper round a `ContextParallelConfig`, accepted wherever one is."""

    context_parallel_config: ContextParallelConfig | None = None

    tensor_parallel_config: ClassVar[None] = None


def unwrap(config: ContextParallelConfig | ParallelConfig) -> ContextParallelConfig:
    inner: object = config
    if isinstance(config, ParallelConfig):
        inner = config.context_parallel_config or ContextParallelConfig()
    if not isinstance(inner, ContextParallelConfig):
        kind = f"{type(inner).__module__}.{type(inner).__qualname__}"
        raise TypeError(f"config is a {kind}. Pass a ringlet.ContextParallelConfig.")
    return inner
