"""Sparse attention in a transformers model: for prefill, in all but the first layers."""

from collections.abc import Iterator

import torch
from torch import nn

from ..common.errors import UnsupportedError
from ..common.sparsity import NO_GRADIENTS, Sparsity
from ..compiler.logs import Log
from ..dispatch.arguments import Settings
from ..execution.inputs import Inputs
from ..masks.router import BLOCK
from ..parallel.sharding import Sharding


class Routing:
    def __init__(self, share: float, log: Log) -> None:
        self._share, self._log = share, log

    def settings(self, given: Inputs, sharding: Sharding | None, exact: Settings) -> Settings:
        """`given` has its heads first."""
        if (given.q.shape[2] if sharding is None else sharding.length) < BLOCK:  # as in decoding
            return exact
        if given.mask is not None:
            self._log.say(
                "has attention that stays exact despite sparsity: it has a dense mask or a bias"
            )
            return exact
        if torch.is_grad_enabled() and any([x is not None and x.requires_grad for x in given]):
            raise UnsupportedError(NO_GRADIENTS.format(self._share))
        if exact.dropout_p:
            raise UnsupportedError(
                f"sparsity is {self._share}, which can't be combined with the attention's dropout "
                f"of {exact.dropout_p}. Call model.eval()."
            )
        return exact._replace(sparsity=self._share)


def routings(model: nn.Module, options: Sparsity) -> dict[nn.Module, Routing]:
    """For each module whose attention would be sparse. It changes nothing."""
    for name in ("exact_text", "exact_steps"):
        if (value := getattr(options, name)) is not None:
            raise UnsupportedError(f"{name} is {value}, which is for diffusers. Leave it out.")
    if not options.share:
        return {}
    stacks = list(_stacks(model))
    if options.exact_layers and not stacks:
        raise UnsupportedError(
            f"exact_layers is {options.exact_layers}, but {type(model).__name__} has no list of "
            "layers. Pass exact_layers=0."
        )
    first = {x for stack in stacks for x in stack[: options.exact_layers].modules()}
    routing = Routing(options.share, Log(type(model).__name__))
    return {module: routing for module in model.modules() if module not in first}


def _stacks(module: nn.Module) -> Iterator[nn.ModuleList]:
    """An encoder and a decoder each have their first layers."""
    for child in module.children():
        if isinstance(child, nn.ModuleList):
            yield child
        else:
            yield from _stacks(child)
