"""Warning when a parallel model is trained on gradients that nobody has averaged."""

import functools
import hashlib
import warnings
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .agreement import Agreement, Post
from .digests import checksum

_WORDS_IN_A_RUN = 256
_SECONDS = 10  # to wait for a peer, whose optimizer may have other weights or skip this step


# For each model whose gradients are still to be compared, how to reach its peers
_waiting: "weakref.WeakKeyDictionary[nn.Module, Post]" = weakref.WeakKeyDictionary()


def compare_at_next_step(model: nn.Module, agreement: Agreement) -> None:
    """Once, before an optimizer applies them. DDP or anyone else may average them until then."""
    _watch_optimizers()
    _waiting[model] = agreement.notice_board()


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(torch.compiler.disable(_before_step))


def _before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    for model in list(_waiting):
        stepped = {id(x) for group in optimizer.param_groups for x in group["params"]}
        own = {name: x for name, x in model.named_parameters() if id(x) in stepped}
        if any(x.grad is not None for x in own.values()):
            _compare(model, _whole_gradients(own), _waiting.pop(model))


def _whole_gradients(weights: dict[str, nn.Parameter]) -> dict[str, Tensor]:
    """Not those that FSDP has sharded, which it has averaged too."""
    return {
        name: x.grad
        for name, x in weights.items()
        if type(x.grad) is Tensor and not (x.grad.is_sparse or hasattr(x, "_fsdp_flattened"))
    }


def _compare(model: nn.Module, gradients: dict[str, Tensor], post: Post) -> None:
    if not gradients:
        return
    sums = [checksum(x.detach(), _WORDS_IN_A_RUN) for x in gradients.values()]
    own = str(torch.stack([x.to(sums[0].device) for x in sums]).sum().item())
    names = hashlib.sha256(repr(list(gradients)).encode()).hexdigest()[:16]
    if len(set(post(names, own, _SECONDS))) > 1:
        warnings.warn(
            f"Each rank has other gradients for this parallel {type(model).__name__}: nobody has "
            "averaged them, so each holds only its own tokens' part. Wrap the model in DDP or "
            "FSDP2 over all ranks, or pass it to accelerator.prepare.",
            stacklevel=1,
        )
