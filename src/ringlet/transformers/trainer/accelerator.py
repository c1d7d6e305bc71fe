"""A trainer's loaders and gathers, made to count groups. See Note [A group is one device]."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from accelerate.data_loader import DataLoaderDispatcher, prepare_data_loader
from accelerate.utils import recursively_apply, slice_tensors
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ...parallel.mesh import Mesh
from .overrides import Counting, Overrides

Method = Callable[..., Any]


def count_groups(trainer: Any, mesh: Mesh, overrides: Overrides) -> None:
    accelerator, groups = trainer.accelerator, _Groups(trainer.accelerator, mesh)
    overrides.set(accelerator, "prepare_data_loader", groups.prepare_data_loader)
    overrides.set(accelerator, "gather", groups.gather)
    overrides.set(accelerator, "reduce", groups.reduce)
    overrides.wrap(accelerator, "gather_for_metrics", groups.gather_for_metrics)
    by_object = trainer.args.eval_use_gather_object
    gather = functools.partial(accelerator.gather_for_metrics, use_gather_object=by_object)
    overrides.set(trainer, "gather_function", gather)
    overrides.set(trainer, "_eval_dataloaders", {})  # Those that it has kept are for all ranks.
    if hasattr(trainer, "get_resumed_dataloader"):
        overrides.wrap(trainer, "get_resumed_dataloader", groups.resumed_data_loader)
    overrides.wrap(trainer, "get_total_train_batch_size", lambda own, *x: own(*x) // mesh.size)
    overrides.wrap(trainer, "floating_point_ops", lambda own, *x: own(*x) / mesh.size)


class _Groups:
    def __init__(self, accelerator: Any, mesh: Mesh) -> None:
        self._accelerator, self._mesh = accelerator, mesh
        self._count, self._own = mesh.branches.size, mesh.branches.rank

    def prepare_data_loader(
        self, loader: Any, device_placement: bool | None = None, slice_fn_for_dispatch: Any = None
    ) -> Any:
        accelerator = self._accelerator
        if not getattr(loader, "_is_accelerate_prepared", False):
            if "rank" in getattr(seeding := loader.worker_init_fn, "keywords", ()):
                loader.worker_init_fn = functools.partial(seeding, rank=self._own)
            places = accelerator.device_placement if device_placement is None else device_placement
            loader = prepare_data_loader(
                loader,
                accelerator.device,
                num_processes=self._count,
                process_index=self._own,
                split_batches=accelerator.split_batches,
                put_on_device=places,
                rng_types=accelerator.rng_types.copy(),
                dispatch_batches=accelerator.dispatch_batches,
                even_batches=accelerator.even_batches,
                slice_fn_for_dispatch=functools.partial(self._slice, slice_fn_for_dispatch),
                use_seedable_sampler=accelerator.use_seedable_sampler,
                data_seed=accelerator.dataloader_config.data_seed,
                non_blocking=accelerator.non_blocking,
                use_stateful_dataloader=accelerator.use_stateful_dataloader,
            )
        if loader not in accelerator._dataloaders:
            accelerator._dataloaders.append(loader)
        return self._dispatching_to_groups(loader)

    def resumed_data_loader(self, own: Method, *args: Any, **kwargs: Any) -> Any:
        return self._dispatching_to_groups(own(*args, **kwargs))

    def _dispatching_to_groups(self, loader: Any) -> Any:
        """Of an iterable data set, rank 0 reads a batch for each process, and sends all to all."""
        if isinstance(loader, DataLoaderDispatcher):
            loader.state = Counting(loader.state, num_processes=self._count)
        return loader

    def _slice(self, own: Method | None, batch: Any, rows: slice, **_: Any) -> Any:
        """The dispatcher asks for this process's rows, and once for the first few, to pad with."""
        size = rows.stop - rows.start
        is_for_padding = rows.start == 0 and self._accelerator.process_index > 0
        first = 0 if is_for_padding else self._own * size
        place = {"process_index": self._own, "num_processes": self._count}
        return (own or slice_tensors)(batch, slice(first, first + size), **place)

    def gather(self, tensor: Any) -> Any:
        return _each(lambda x: self._from_each_group(torch.atleast_1d(x)).flatten(0, 1), tensor)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        """accelerate itself ignores `scale`, except on XLA."""

        def reduced(x: Tensor) -> Tensor:
            every = self._from_each_group(x)
            total = every.amax(0) if reduction == "max" else every.sum(0).to(x.dtype)
            return total / self._count if reduction == "mean" else total

        return _each(reduced, tensor)

    def _from_each_group(self, x: Tensor) -> Tensor:
        x = x.detach().contiguous()
        return self._mesh.branches.all_gather(x) if self._count > 1 else x[None]

    def gather_for_metrics(self, own: Method, data: Any, use_gather_object: bool = False) -> Any:
        """Tensors go through `gather`. Lists of objects are joined, so one rank speaks for all."""
        if not use_gather_object and all(map(torch.is_tensor, tree_leaves(data))):
            return own(data)
        return own([] if self._mesh.rank else data, use_gather_object=True)


def _each(function: Callable[[Tensor], Tensor], tensors: Any) -> Any:
    return recursively_apply(function, tensors, error_on_other_type=True)
