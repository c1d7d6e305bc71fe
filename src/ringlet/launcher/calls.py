"""The public call. It imports little, as `import ringlet` needs torch alone."""

import importlib.util
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from ..parallel.config import ContextParallelConfig, ParallelConfig, unwrap, wrap
from .devices import accelerators

if TYPE_CHECKING:
    from .driver import Driver
    from .proxy import LaunchedPipeline


def launch(
    model: str | os.PathLike[str] | Callable[..., Any],
    config: ContextParallelConfig | ParallelConfig | None = None,
    **options: Any,
) -> "LaunchedPipeline":
    """Start ranks that share a diffusers pipeline, and return an object that is called like it.

    Use it in a `with` block, or call its `close`. Under torchrun it starts nothing: rank 0 gets the
    object, and the other ranks serve it and then exit.

    Args:
        model: A Hub id, a folder, "ringlet:shapes" for the built-in model, or a function that
            returns a pipeline. The function runs on every rank.
        config: How the ranks share the pipeline. By default, `ParallelConfig.auto` on all GPUs.
        options: Those of `from_pretrained`, such as `torch_dtype`, or of the function.
    """
    if not (isinstance(model, (str, os.PathLike)) or _is_function(model)):
        raise TypeError(
            f"model is a {type(model).__name__}. Pass a Hub id, a folder, or a function that "
            "returns the pipeline, so that each rank can load its own."
        )
    ranks = _ranks_for(config)
    require_libraries()
    driver = start_ranks(ranks)
    try:
        # While the ranks start. Otherwise the first result would wait seconds for its class.
        importlib.import_module("diffusers.pipelines.pipeline_utils")
        return driver.load(_load_and_share, model, config, options)
    except BaseException:
        driver.close()
        raise


def start_ranks(ranks: int) -> "Driver":
    """It doesn't wait for them. Under torchrun, it returns only on rank 0."""
    from .driver import Driver
    from .processes import Processes
    from .proxy import proxy_for

    if torchrun_ranks():
        return Driver(importlib.import_module(".links", __package__).lead_or_follow(), proxy_for)
    return Driver(Processes(ranks), proxy_for)


def require_libraries() -> None:
    for package in ("diffusers", "transformers", "PIL", "cloudpickle"):
        if importlib.util.find_spec(package) is None:
            raise ImportError(f"{package} is missing. Run `pip install 'ringlet[models]'`.")


def torchrun_ranks() -> int | None:
    return int(os.environ["WORLD_SIZE"]) if dist.is_torchelastic_launched() else None


def _is_function(model: Any) -> bool:
    """A pipeline and a model can be called too."""
    return callable(model) and not (hasattr(model, "components") or hasattr(model, "forward"))


def _ranks_for(config: ContextParallelConfig | ParallelConfig | None) -> int:
    everyone = torchrun_ranks() or accelerators() or 1
    if config is None:
        return everyone
    context, whole = unwrap(config), wrap(config)
    if context.mesh is not None:
        raise ValueError(
            f"config has mesh={context.mesh}, but launch uses all of its ranks. Leave mesh out, "
            "and choose the GPUs with CUDA_VISIBLE_DEVICES."
        )
    ranks = whole.cfg_degree * context.ring_degree * context.ulysses_degree
    if ranks == 1 and (whole.parallel_vae or whole.shard_weights):
        return everyone
    if torchrun_ranks() not in (None, ranks):
        raise ValueError(
            f"config is for {ranks} ranks, but torchrun started {everyone}. Choose degrees whose "
            f"product is {everyone}, or leave config out."
        )
    return ranks


def _load_and_share(model: Any, config: Any, options: dict[str, Any]) -> Any:
    loading = importlib.import_module(".loading", __package__)
    pipeline = loading.load(model, options)
    loading.share(pipeline, ParallelConfig.auto(pipeline) if config is None else wrap(config))
    return pipeline
