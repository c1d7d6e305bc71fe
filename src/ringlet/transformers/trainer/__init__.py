"""`enable_parallelism` for the trainers of transformers and TRL.

Note [A group is one device]
Every rank of a group gets the same batch, and computes that batch's whole loss. The average of the
gradients over all ranks, which DDP and FSDP make, is then their average over the groups. So the
trainer only has to count groups where it would count processes.
"""

import dataclasses
import warnings
from typing import Any

import torch

from ...parallel.config import ParallelConfig
from ...parallel.mesh import Mesh, mesh_for
from .. import models
from .accelerator import count_groups
from .overrides import Overrides
from .refusals import check_trainer, why_logits_are_read
from .steps import Steps

_SHARE_OF_MEMORY = 1 / 8  # that attention's results may take, so that checkpointing reuses them
_BYTES_ON_A_CPU = 2**32


def enable_parallelism(trainer: Any, config: ParallelConfig, plan: Any = None) -> None:
    groups = check_trainer(trainer, config)
    traits = {model: models.check_model(model, config, plan) for model in _models_of(trainer)}
    # As with guidance branches, each group has a mesh of its own and a place among the others.
    mesh = mesh_for(dataclasses.replace(config, cfg_degree=groups))
    disable_parallelism(trainer)
    parallelism, *_ = [models.share(x, mesh, traits[x], config.shard_kv_cache) for x in traits]
    parallelism.bytes_to_keep = _bytes_to_keep(mesh, trainer.args.device)
    trainer._ringlet_overrides = overrides = Overrides()
    if mesh.size > 1:
        count_groups(trainer, mesh, overrides)
    reason = parallelism.head and why_logits_are_read(trainer, parallelism.head)
    Steps(trainer, mesh, parallelism.head, reads_logits=bool(reason)).install(overrides)
    if mesh.size > 1 and reason:
        warnings.warn(
            f"This {type(trainer).__name__} {reason}. So every rank computes the logits of the "
            "whole sequence, which takes more memory.",
            stacklevel=1,
        )


def disable_parallelism(trainer: Any) -> None:
    if overrides := vars(trainer).pop("_ringlet_overrides", None):
        overrides.undo()
    for model in _models_of(trainer):
        models.disable_parallelism(model)


def _models_of(trainer: Any) -> list[Any]:
    """DPO has a second one, for its reference."""
    found = trainer.model, getattr(trainer, "ref_model", None)
    return [getattr(x, "_orig_mod", x) for x in found if x is not None]


def _bytes_to_keep(mesh: Mesh, device: torch.device) -> int:
    """The same on every rank."""
    own = _BYTES_ON_A_CPU
    if device.type != "cpu":
        total = torch.get_device_module(device).get_device_properties(device).total_memory
        own = int(total * _SHARE_OF_MEMORY)
    return min(mesh.agreement.share(own).values()) if mesh.agreement else own
