"""Keeping a parallel model's forwards in step: the same call, input and weights on every rank."""

import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..common.memory import is_capturing
from ..common.named import BY_NAME, Named
from . import same_gradients
from .agreement import Agreement, Header
from .mesh import Mesh
from .replays import after_each_replay, before_each_replay
from .same_input import check_same_input
from .same_weights import WeightWatch, difference_in_weights

# Training and offloading change the weights on all ranks in every step, and comparing them waits
# for the device. So after a few such steps in a row, only one in many is compared.
_ALWAYS_COMPARED, _THEN_ONE_IN = 8, 64
_SAME_WEIGHTS = (
    "Load the same weights and adapters on every rank, and seed any that are drawn at random. In "
    "training, average the gradients over all ranks, as DDP and FSDP do."
)

IsShared = Callable[[tuple[Any, ...], dict[str, Any]], bool]  # of a forward's arguments


class WeightCheck:
    """It compares a model's weights among ranks whenever any rank's have changed."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._watch: WeightWatch | None = None  # None until the weights are found to be the same
        self._changes_in_a_row = 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_watch": None}

    def warn_if_different(self, agreement: Agreement) -> None:
        """They aren't refused yet, because DDP and FSDP may still send rank 0's to the others."""
        if difference := self._compare(agreement, is_new_call=True):
            message = f"Ranks have different weights, which a forward will refuse: {difference}."
            warnings.warn(f"{message} {_SAME_WEIGHTS}", stacklevel=1)

    def is_due(self) -> bool:
        return not self._watch or self._watch.has_changed()

    def settle(self, agreement: Agreement, changed: list[bool]) -> None:
        """`changed` has each rank's `is_due`. It raises on every rank or on none."""
        self._changes_in_a_row = streak = self._changes_in_a_row + 1 if all(changed) else 0
        if self._watch and streak > _ALWAYS_COMPARED and streak % _THEN_ONE_IN:
            self._watch = WeightWatch(self._model)
        elif any(changed) and (difference := self._compare(agreement, is_new_call=False)):
            raise ValueError(f"Ranks have different weights: {difference}. {_SAME_WEIGHTS}")

    def _compare(self, agreement: Agreement, is_new_call: bool) -> str | None:
        difference = difference_in_weights(self._model, agreement, is_new_call)
        self._watch = None if difference else WeightWatch(self._model)
        return difference


class Lockstep(Named):
    """Build it on every rank. It changes nothing in the model."""

    def __init__(self, model: nn.Module, mesh: Mesh) -> None:
        super().__init__()
        self._model, self._mesh = model, mesh
        self._settings: dict[str, Any] = {}
        self._may_train = False  # in the forward that is running now
        self._weights, self._has_trained = WeightCheck(model), False
        if mesh.agreement:
            self._weights.warn_if_different(mesh.agreement)

    def attach(self, module: nn.Module, is_shared: IsShared | None = None) -> Any:
        """Watch for the end of the forward that calls `compare`, and return the hook's handle.

        `is_shared` says whether a forward is one that every rank makes. By default all are.
        """
        hook = functools.partial(self._end, is_shared)
        return module.register_forward_hook(hook, with_kwargs=True, always_call=True)

    def compare(self, tensors: dict[str, Tensor], settings: dict[str, Any]) -> Tensor:
        """Call it after a forward's own checks. It raises on every rank, or returns 1.

        In a CUDA graph, different values give NaN instead. Multiply some input by the result,
        which also keeps the compiler from dropping the check.
        """
        if not torch.compiler.is_compiling():
            self._settings = settings
            self._may_train = torch.is_grad_enabled()
        return _compare_op([x.detach() for x in tensors.values()], ",".join(tensors), self.name)

    def refuse(self, error: BaseException) -> None:
        """Tell the peers, which would otherwise wait, that this rank has left a forward."""
        if agreement := self._mesh.agreement:
            agreement.refuse(error, is_new_call=not agreement.in_forward)
            agreement.in_forward = False

    def _compare(self, tensors: dict[str, Tensor]) -> Tensor:
        device, settings, self._settings = next(iter(tensors.values())).device, self._settings, {}
        if (agreement := self._mesh.agreement) is None:
            return torch.ones((), device=device, dtype=torch.float32)
        fields = {"operation": f"a forward of {type(self._model).__name__}"}
        shapes = {name: (list(x.shape), x.dtype) for name, x in tensors.items()}
        header = self._mesh.header(fields | shapes | settings)
        agreement.in_forward = True
        if is_capturing(device):
            before_each_replay(functools.partial(self._begin, header))
            # NCCL's watchdog doesn't time a graph's collectives, but it times one that follows.
            after_each_replay(lambda: self._mesh.gather_all(torch.empty(1, device=device)))
        else:
            self._begin(header)
        return check_same_input(self._mesh, tensors)

    def _begin(self, header: Header) -> None:
        agreement = self._mesh.agreement
        assert agreement
        self._weights.settle(agreement, agreement.check(header, flag=self._weights.is_due()))
        if self._may_train and not self._has_trained:
            self._has_trained = True
            same_gradients.compare_at_next_step(self._model, agreement)

    def _end(
        self, is_shared: IsShared | None, module: nn.Module, args: Any, kwargs: Any, output: Any
    ) -> None:
        if torch.compiler.is_compiling() or (agreement := self._mesh.agreement) is None:
            return
        error = sys.exc_info()[1] if output is None else None
        if error and (agreement.in_forward or is_shared is None or is_shared(args, kwargs)):
            self.refuse(error)
        agreement.in_forward = False


def is_parallel(model: nn.Module) -> bool:
    modules = set(model.modules())
    locksteps = [x for x in list(BY_NAME.values()) if isinstance(x, Lockstep)]
    return any(x._model in modules and x._mesh.agreement for x in locksteps)


@torch.library.custom_op("ringlet::same_input", mutates_args=())
def _compare_op(tensors: list[Tensor], names: str, lockstep: str) -> Tensor:
    return BY_NAME[lockstep]._compare(dict(zip(names.split(","), tensors, strict=True)))


@_compare_op.register_fake
def _(tensors: list[Tensor], names: str, lockstep: str) -> Tensor:
    return tensors[0].new_empty((), dtype=torch.float32)
