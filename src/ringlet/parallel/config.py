"""How many ranks share a sequence, and by which strategy."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import torch.distributed as dist

from .agreement import agreement_among
from .cost import Work, cheapest
from .generation import describers, fastest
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
            if getattr(self, name) is None:  # diffusers' default
                object.__setattr__(self, name, 1)
            _check_degree(name, getattr(self, name))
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
    """How a whole pipeline is shared among `cfg_degree * ring_degree * ulysses_degree` ranks.

    Attributes:
        context_parallel_config: How each sequence is sharded. With None, none is.
        cfg_degree: How many guidance branches run side by side. In a `mesh`, they are "cfg".
        parallel_vae: The ranks share each call of the VAE, so all of them must make it.
        shard_weights: Each rank stores a share of the denoisers and the text encoders.
        shard_kv_cache: For a transformers model, a prompt and its K/V cache are sharded too, so
            every rank must call `generate`.

    If every degree is 1, `parallel_vae` and `shard_weights` apply to the whole world.
    """

    context_parallel_config: ContextParallelConfig | None = None
    cfg_degree: int = 1
    parallel_vae: bool = False
    shard_weights: bool = False
    shard_kv_cache: bool = False

    tensor_parallel_config: ClassVar[None] = None

    def __post_init__(self) -> None:
        _check_degree("cfg_degree", self.cfg_degree)
        for name in ("parallel_vae", "shard_weights", "shard_kv_cache"):
            if not isinstance(value := getattr(self, name), bool):
                raise TypeError(f"{name} is {value!r}. Pass True or False.")

    @classmethod
    def auto(cls, pipe: Any, /, **arguments: Any) -> "ParallelConfig":
        """The config over the whole world that is projected fastest. Call it on every rank.

        `arguments` are any of those that the pipeline will be called with. Its size and its
        guidance count, and by default they are the pipeline's own.
        """
        generation = describers[0](pipe, arguments)
        ranks = dist.get_world_size() if dist.is_initialized() else 1
        if ranks == 1:
            return cls()
        choice = [*fastest(generation, ranks, measure_topology()), generation.needs_sharded_weights]
        if agreement := agreement_among(list(range(ranks))):  # Their GPUs may differ in memory.
            choices = list(agreement.share(choice).values())
            choice = [*choices[0][:3], any(x[3] for x in choices)]
        cfg, ring, ulysses, shard_weights = choice
        context = ContextParallelConfig(ring, ulysses) if ring * ulysses > 1 else None
        return cls(context, cfg, generation.has_vae, bool(shard_weights))


def _check_degree(name: str, degree: Any) -> None:
    if not isinstance(degree, int) or isinstance(degree, bool):
        raise TypeError(f"{name} is {degree!r}. Pass a number of ranks, as an int.")
    if degree < 1:
        raise ValueError(f"{name} is {degree}. Pass 1 to leave it off, or more.")


def unwrap(config: ContextParallelConfig | ParallelConfig) -> ContextParallelConfig:
    inner: object = config
    if isinstance(config, ParallelConfig):
        inner = config.context_parallel_config or ContextParallelConfig()
    if not isinstance(inner, ContextParallelConfig):
        kind = f"{type(inner).__module__}.{type(inner).__qualname__}"
        raise TypeError(f"config is a {kind}. Pass a ringlet.ContextParallelConfig.")
    return inner


def wrap(config: ContextParallelConfig | ParallelConfig) -> ParallelConfig:
    inner = unwrap(config)
    return config if isinstance(config, ParallelConfig) else ParallelConfig(inner)
