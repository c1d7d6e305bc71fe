"""The sparse attention that a user has asked of a whole model."""

from typing import NamedTuple


class Sparsity(NamedTuple):
    """The arguments of `set_attention_backend`. None is an option that wasn't given."""

    share: float
    exact_text: bool | None = None
    exact_steps: int | None = None
    exact_layers: int = 1


NO_GRADIENTS = (
    "sparsity is {}, which has no backward, and gradients are on. Call the model under "
    "torch.no_grad(), or to train it, call ringlet.set_attention_backend again without sparsity."
)
