"""What happens round a trainer's steps. See Note [A group is one device]."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from ...common.errors import UnsupportedError
from ...parallel.generators import follow_first_rank
from ...parallel.mesh import Mesh
from ..head import IGNORED, LOSS_OUTSIDE, Head, ShardOfLogits, mean_over_ranks
from .overrides import Counting, Overrides

Method = Callable[..., Any]


class Steps:
    def __init__(self, trainer: Any, mesh: Mesh, head: Head | None, reads_logits: bool) -> None:
        self._trainer, self._mesh, self._head = trainer, mesh, head
        self._reads_logits = reads_logits

    def install(self, overrides: Overrides) -> None:
        overrides.wrap(self._trainer, "training_step", self._train)
        overrides.wrap(self._trainer, "prediction_step", self._predict)
        for name in ("get_train_dataloader", "get_batch_samples", "evaluation_loop"):
            overrides.wrap(self._trainer, name, self._load)

    def _load(self, own: Method, *args: Any, **kwargs: Any) -> Any:
        """Samplers and collators draw at random, and ranks may resume from other groups' states."""
        if self._mesh.size > 1:
            follow_first_rank(self._mesh)
        return own(*args, **kwargs)

    def _train(self, own: Method, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        with self._in_a_step(inputs, needs_logits=False) as given:
            return own(model, given, *args, **kwargs)

    def _predict(
        self,
        own: Method,
        model: Any,
        inputs: Any,
        prediction_loss_only: bool,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        with self._in_a_step(inputs, needs_logits=not prediction_loss_only) as given:
            return own(model, given, prediction_loss_only, *args, **kwargs)

    @contextlib.contextmanager
    def _in_a_step(self, inputs: Any, needs_logits: bool) -> Iterator[Any]:
        """Only here are `num_processes` the groups: saving under FSDP needs the real number."""
        trainer, mesh, overrides = self._trainer, self._mesh, Overrides()
        if self._head and not self._head.is_of(trainer.model):
            raise UnsupportedError(
                "The trainer's model isn't the one that was made parallel. Call "
                "ringlet.enable_parallelism(trainer, config) after the last change to it."
            )
        with contextlib.ExitStack() as undo:
            undo.callback(overrides.undo)
            if mesh.size > 1:
                place = {"num_processes": mesh.branches.size, "process_index": mesh.branches.rank}
                overrides.set(trainer, "accelerator", Counting(trainer.accelerator, **place))
            if self._head and (needs_logits or self._reads_logits):
                undo.enter_context(self._head.returning_logits())
            elif self._head and trainer.label_smoother is not None and "labels" in inputs:
                inputs = {**inputs, LOSS_OUTSIDE: inputs["labels"]}
                overrides.set(trainer, "label_smoother", _Smoother(trainer.label_smoother, mesh))
            yield inputs


class _Smoother:
    """The trainer's label smoother, on a shard."""

    def __init__(self, own: Method, mesh: Mesh) -> None:
        self._own, self._mesh = own, mesh

    def __call__(
        self, output: Any, labels: Tensor, shift_labels: bool = False, **counts: Any
    ) -> Tensor:
        if not isinstance(shard := output["logits"], ShardOfLogits):  # It was too short to share.
            return self._own(output, labels, shift_labels, **counts)
        if not shift_labels:
            raise UnsupportedError(
                "The trainer doesn't know this model's class as a causal one, and would smooth "
                "labels that it hasn't shifted. Set label_smoothing_factor to 0."
            )
        items = counts.get("num_items_in_batch")
        items = (labels[..., 1:] != IGNORED).sum() if items is None else items
        loss = self._own(shard, shard.labels, num_items_in_batch=items / self._mesh.size)
        return mean_over_ranks(loss, self._mesh)
