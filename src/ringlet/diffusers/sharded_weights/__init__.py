"""Each rank stores a share of a model's weights, and torch's FSDP2 gathers one block at a time."""

from collections.abc import Sequence
from typing import Any

from ...common.errors import UnsupportedError
from ...compiler.cuda_graphs import Replayer
from ...parallel.mesh import Mesh
from ...parallel.same_weights import difference_in_weights, has_sharded_weights
from .refusals import unfit_hook, unfit_weight


def check(model: Any) -> None:
    """Raise what this rank alone can see, while nothing has changed."""
    reason = unfit_hook(model, model.modules())
    if reason := reason or (None if has_sharded_weights(model) else unfit_weight(model)):
        raise UnsupportedError(f"shard_weights is True, but {type(model).__name__} has {reason}")


def compare(models: Sequence[Any], mesh: Mesh) -> None:
    """Raise on every rank if their weights differ, which shards would hide."""
    for model in models if mesh.agreement else ():
        assert mesh.agreement
        if difference := difference_in_weights(model, mesh.agreement, is_new_call=True):
            raise ValueError(
                f"shard_weights is True, but ranks have different weights in "
                f"{type(model).__name__}: {difference}. Load the same weights and adapters on "
                "every rank, and seed any that are drawn at random."
            )


def shard(model: Any, mesh: Mesh) -> None:
    """A model that is already sharded over these ranks stays as it is."""
    if has_sharded_weights(model) and model._ringlet_gathering.group.mesh is mesh:
        return
    unshard(model)
    if mesh.size > 1 and next(model.parameters(), None) is not None:
        # FSDP takes a second to import.
        from .gathering import Gathering
        from .methods import replace_methods
        from .shards import Group

        if isinstance(model._compiled_call_impl, Replayer):  # Its graphs keep the whole weights.
            model._compiled_call_impl.forget()
        model._ringlet_gathering = Gathering(model, Group(mesh))
        replace_methods(model._ringlet_gathering)


def unshard(model: Any) -> None:
    """It does nothing to a model that Ringlet hasn't sharded."""
    if not has_sharded_weights(model):
        return
    from .methods import restore_methods

    gathering = model._ringlet_gathering
    gathering.group.agree({"operation": f"gathering all the weights of {type(model).__name__}"})
    gathering.remove()
    gathering.group.gather_for_good(model)
    restore_methods(model)
    del model._ringlet_gathering


def stand_by(model: Any) -> None:
    """Take part in the gathers of one forward that only other ranks run."""
    if has_sharded_weights(model):
        model._ringlet_gathering.stand_by()
