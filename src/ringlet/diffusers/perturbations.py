"""The hooks with which guiders weaken a prediction, where they depend on the whole sequence."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..common.errors import UnsupportedError
from .hook_adapter import HookAdapter


class SkipDropout(HookAdapter):
    """Layer skipping with a dropout between 0 and 1. One mask is drawn for the whole sequence.

    It is one process's mask, unless the layer's output isn't contiguous there: torch draws in the
    order of memory.
    """

    def install(self) -> None:
        self.replace(self.hook.fn_ref, "forward", self._forward)

    def _forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return self._drop(self.hook.fn_ref.original_forward(*args, **kwargs))

    @torch.compiler.disable
    def _drop(self, output: Any) -> Tensor:
        drop = functools.partial(F.dropout, p=self.hook.dropout)
        # diffusers fails on a layer that returns two streams, and so do we, in the same way.
        return self.shards.on_whole(drop, output) if isinstance(output, Tensor) else drop(output)


class QueryBlur(HookAdapter):
    """Smoothed-energy guidance blurs the queries as one square picture."""

    def install(self) -> None:
        self._blur = self.replace(self.hook.fn_ref, "post_forward", self._post_forward)

    @torch.compiler.disable
    def _post_forward(self, module: nn.Module, queries: Tensor) -> Tensor:
        if any(len(streams) > 1 for streams in self.host.streams.step.padding):
            raise UnsupportedError(
                f"Smoothed-energy guidance on {self.path} may blur padded text into the image, and "
                "those tokens hold other values under Ringlet. Leave out the attention mask, or "
                "use another guider."
            )
        return self.shards.on_whole(functools.partial(self._blur, module), queries)
