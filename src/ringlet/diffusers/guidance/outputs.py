"""The form of a model's output, which a branch must know to return it without running."""

from typing import Any, NamedTuple

from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_structure, tree_unflatten

_TENSOR = "tensor"


class Form(NamedTuple):
    structure: Any
    leaves: tuple[Any, ...]  # each is `_TENSOR`, None, or the length of a list of tensors

    @property
    def count(self) -> int:  # type: ignore[override]
        return sum(1 if x == _TENSOR else x or 0 for x in self.leaves)

    @property
    def is_list(self) -> bool:
        return any(isinstance(x, int) for x in self.leaves)

    def for_batch(self, batch: int) -> "Form":
        """Of a model whose lists have a tensor for each sample."""
        return self._replace(leaves=tuple(batch if isinstance(x, int) else x for x in self.leaves))

    def build(self, tensors: list[Tensor]) -> Any:
        rest = iter(tensors)
        values = [
            next(rest) if x == _TENSOR else None if x is None else [next(rest) for _ in range(x)]
            for x in self.leaves
        ]
        return tree_unflatten(values, self.structure)


ONE_TENSOR = Form(tree_structure((0,)), (_TENSOR,))


def take_apart(output: Any) -> tuple[Form | None, list[Tensor]]:
    """There is no form if it holds something that can't be sent."""
    values, structure = tree_flatten(output, is_leaf=_is_list)
    if not all(x is None or type(x) is Tensor or _is_list(x) for x in values):
        return None, []
    leaves = [len(x) if _is_list(x) else None if x is None else _TENSOR for x in values]
    tensors = [y for x in values if x is not None for y in (x if _is_list(x) else [x])]
    return Form(structure, tuple(leaves)), tensors


def _is_list(x: Any) -> bool:
    return type(x) is list and all(type(y) is Tensor for y in x)
