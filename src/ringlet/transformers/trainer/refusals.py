"""The trainers and the settings that we can't serve. Nothing here communicates."""

import sys
from typing import Any

import torch.distributed as dist
from torch.torch_version import TorchVersion
from torch.utils.data import IterableDataset

from ...common.errors import UnsupportedError
from ...parallel.config import ParallelConfig, unwrap
from ..head import Head

_SERVED = {
    "transformers.trainer.Trainer",
    "trl.trainer.base_trainer._BaseTrainer",
    "trl.trainer.sft_trainer.SFTTrainer",
    "trl.trainer.dpo_trainer.DPOTrainer",
}
_OLDEST_TRL = "1.14"  # An earlier head takes another path on a shard that has no label.
_LIBRARIES = ("transformers.", "trl.")
_STEPS = ("compute_loss", "_compute_loss", "training_step", "prediction_step")


def check_trainer(trainer: Any, config: ParallelConfig) -> int:
    """The number of groups."""
    if reason := _why_not_class(type(trainer)) or _why_not_settings(trainer):
        raise UnsupportedError(f"This {type(trainer).__name__} can't be made parallel: {reason}")
    context = unwrap(config)
    if context.mesh is not None:
        raise UnsupportedError(
            "mesh is given, but a trainer uses all ranks. Leave it out: the degrees give the size "
            "of a group, and the groups are data parallel."
        )
    size, world = context.ring_degree * context.ulysses_degree, trainer.args.world_size
    if world % size or (dist.is_initialized() and dist.get_world_size() != world):
        raise ValueError(
            f"ring_degree={context.ring_degree} x ulysses_degree={context.ulysses_degree} is "
            f"{size} ranks, but the trainer has {world}. Start the program with `torchrun "
            f"--nproc-per-node N`, where N is a multiple of {size}. On CPUs, pass use_cpu=True."
        )
    return world // size


def why_logits_are_read(trainer: Any, head: Head) -> str | None:
    if trainer.compute_loss_func is not None or _overridden(type(trainer), _STEPS):
        return "has a loss of your own, which may read the logits"
    if _is_trls(type(trainer)) and not head.is_trls:
        return "doesn't use TRL's fused head, which newer versions of TRL have"
    return None


def _is_trls(kind: type) -> bool:
    return any(x.__module__.startswith("trl.") for x in kind.__mro__)


def _overridden(kind: type, methods: tuple[str, ...]) -> list[str]:
    own = [x for x in kind.__mro__ if not x.__module__.startswith(_LIBRARIES)]
    return [name for name in methods if any(name in vars(x) for x in own)]


def _why_not_class(kind: type) -> str | None:
    for base in kind.__mro__:
        name = f"{base.__module__}.{base.__name__}"
        if name.startswith(_LIBRARIES) and name not in _SERVED:
            return (
                f"Ringlet serves Trainer, SFTTrainer and DPOTrainer, and not {base.__name__}. Use "
                "one of those, or train without context parallelism."
            )
    if _is_trls(kind) and TorchVersion(version := sys.modules["trl"].__version__) < _OLDEST_TRL:
        return f"TRL's version is {version}. Upgrade it to {_OLDEST_TRL} or newer."
    return None


def _why_not_settings(trainer: Any) -> str | None:
    args, accelerator = trainer.args, trainer.accelerator
    if trainer.model_init is not None:
        return "it has a model_init, and so builds a new model in train(). Pass model instead."
    if trainer.is_deepspeed_enabled:
        return "it uses DeepSpeed. Use DDP or FSDP2."
    if trainer.is_fsdp_xla_enabled or (trainer.is_fsdp_enabled and not accelerator.is_fsdp2):
        return "it uses FSDP1. Pass fsdp_config={'version': 2}."
    if getattr(accelerator.parallelism_config, "non_data_parallel_size", 1) > 1:
        return "its parallelism_config shares each batch already. Leave that out."
    if args.n_gpu > 1:
        return f"one process has {args.n_gpu} GPUs. Start the program with torchrun."
    if getattr(args, "train_sampling_strategy", None) == "batch_rebalance":
        return "train_sampling_strategy is 'batch_rebalance'. Use 'group_by_length' or 'random'."
    dispatches = accelerator.dispatch_batches
    if dispatches is None:
        dispatches = isinstance(trainer.train_dataset, IterableDataset)
    if dispatches and not hasattr(trainer, "get_resumed_dataloader"):
        return (
            "rank 0 reads its data for all, which this version of transformers can't resume for "
            "groups. Upgrade transformers, or pass accelerator_config={'dispatch_batches': False}."
        )
    return None
