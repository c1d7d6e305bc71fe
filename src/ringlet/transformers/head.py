"""A language model's head on shards, so that no rank holds the whole sequence's logits.

The hook before the model splits the labels, which tells the decoder not to gather its result. The
hook after it gives every rank the whole loss. A head or a loss that we don't know gets neither, and
sees the whole hidden states.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.loss.loss_utils import ForCausalLMLoss

from ..attachments.known import forward_of, home_of
from ..parallel.lockstep import Lockstep
from ..parallel.mesh import Mesh
from ..parallel.sharding import Sharding, stack_over_ranks
from .arguments import Signatures, check_length, tokens_of
from .hook_order import InnermostHooks

IGNORED = -100  # a label that doesn't count
# A keyword of the model. Given the labels of a loss that is computed outside it, it returns its
# logits as a `ShardOfLogits`.
LOSS_OUTSIDE = "ringlet_loss_outside"
_SUMS = "num_correct_tokens", "entropy_sum", "num_valid_tokens"  # over a shard's tokens


class ShardOfLogits(NamedTuple):
    """It isn't a tensor, so that nothing takes it for the whole."""

    logits: Tensor
    labels: Tensor  # shifted, and of this rank's tokens


class Head:
    def __init__(
        self,
        model: Any,
        inner: Any,
        mesh: Mesh,
        lockstep: Lockstep,
        sharding_for: Callable[[dict[str, Any]], Sharding | None],
    ) -> None:
        self._model, self._inner, self._mesh, self._lockstep = model, inner, mesh, lockstep
        self._sharding_for, self._signatures = sharding_for, Signatures(model)
        self._returns_logits = False
        self._hooks = InnermostHooks(model, self._split_labels, self._join)

    def remove(self) -> None:
        self._hooks.remove()

    def is_of(self, model: Any) -> bool:
        return getattr(model, "_orig_mod", model) is self._model

    @contextlib.contextmanager
    def returning_logits(self) -> Iterator[None]:
        """Meanwhile, a call with labels returns the whole logits too."""
        before, self._returns_logits = self._returns_logits, True
        try:
            yield
        finally:
            self._returns_logits = before

    @property
    def is_trls(self) -> bool:
        return self._is_trls_fused() or self._is_trls_chunked()

    def _is_trls_fused(self) -> bool:
        """TRL's forward is the stock one, unless it is given `fused_lm_head`."""
        return home_of(forward_of(self._inner)) == "trl.trainer.utils."

    def _is_trls_chunked(self) -> bool:
        """That of an older TRL's `SFTTrainer`. Given labels, it returns `_SUMS` and no logits."""
        return home_of(forward_of(self._inner)) == "trl.trainer.sft_trainer."

    def _is_stock(self) -> bool:
        """Others, such as Liger's, may shift the labels themselves."""
        home = home_of(forward_of(self._inner))
        return home.startswith("transformers.models.") or self._is_trls_fused()

    def _takes_a_shard(self, given: dict[str, Any], is_loss_outside: bool) -> bool:
        if self._model is not self._inner and self._model.active_peft_config.is_prompt_learning:
            return False  # PEFT is about to put tokens and labels in front.
        if given.get("fused_lm_head"):
            is_plain = given.get("support_ids") is given.get("score_ids") is None
            return self._is_trls_fused() and is_plain and given.get("labels") is not None
        if self._is_trls_chunked():
            return given.get("labels") is not None
        kept = given.get("logits_to_keep", 0)
        if self._returns_logits or isinstance(kept, Tensor) or kept or not self._is_stock():
            return False
        if given.get("labels") is None:
            return is_loss_outside
        return self._inner.loss_function is ForCausalLMLoss

    def _split_labels(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        given = self._signatures.named(model, args, kwargs)
        outside = given.pop(LOSS_OUTSIDE, None)
        takes_a_shard = self._takes_a_shard(given, outside is not None)
        if not takes_a_shard or (sharding := self._sharding_for(given)) is None:
            if type(kept := given.get("logits_to_keep")) is int and kept > 0 and self._is_stock():
                return (), given | {"ringlet_last_tokens": kept}
            return None if outside is None else ((), given)
        has_loss, ignored = given.get("labels") is not None, given.get("ignore_index", IGNORED)
        labels = given.get("shift_labels") if has_loss else None
        if labels is None:
            labels = F.pad((given["labels"] if has_loss else outside)[:, 1:], (0, 1), value=ignored)
        try:
            check_length("labels", labels, tokens_of(given)[1])
        except ValueError as error:
            self._lockstep.refuse(error)
            raise
        split = _Split(sharding, sharding.split(labels, 1), given.get("shift_labels") is not None)
        given |= {"ringlet_labels": labels, "ringlet_split": split}
        if not has_loss:
            return (), given
        items = given.get("num_items_in_batch")
        if items is None:  # TRL's head gives 0 for a batch without labels, and the stock one NaN.
            least = given.get("fused_lm_head") or self._is_trls_chunked()
            items = (labels != ignored).sum().clamp(min=int(bool(least)))
        # So the ranks' losses average to the whole one, however the labels fall among them.
        given["num_items_in_batch"] = items / self._mesh.size
        return (), given | {"labels": split.labels, "shift_labels": split.labels}

    def _join(self, model: nn.Module, args: Any, given: dict[str, Any], output: Any) -> Any:
        if (split := given.get("ringlet_split")) is None:
            return output
        if given.get("fused_lm_head"):
            return type(output)(**{name: self._whole(x, split) for name, x in output.items()})
        if given.get("labels") is None:
            return type(output)(**{**output, "logits": ShardOfLogits(output.logits, split.labels)})
        loss = mean_over_ranks(output[0], self._mesh)
        # The logits are a shard's, which would be mistaken for the whole.
        if isinstance(output, tuple):
            return (loss, *(None if getattr(x, "ndim", 0) == 3 else x for x in output[1:]))
        sums = {x: stack_over_ranks(output[x], self._mesh).sum() for x in _SUMS if x in output}
        return type(output)(**{**output, **sums, "loss": loss, "logits": None})

    def _whole(self, x: Tensor, split: "_Split") -> Tensor:
        """TRL's head returns losses, and figures for each token that has one after it."""
        if x.dim() == 0:
            return mean_over_ranks(x, self._mesh)
        whole = split.sharding.gather(x.byte() if x.dtype == torch.bool else x, 1).to(x.dtype)
        return whole if split.came_shifted else whole[:, :-1]


class _Split:
    """It isn't a tuple, which wrappers such as FSDP would rebuild."""

    def __init__(self, sharding: Sharding, labels: Tensor, came_shifted: bool) -> None:
        self.sharding, self.labels, self.came_shifted = sharding, labels, came_shifted


def mean_over_ranks(loss: Tensor, mesh: Mesh) -> Tensor:
    return stack_over_ranks(loss, mesh).mean()
