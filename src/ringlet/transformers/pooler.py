"""BERT's pooler, which is inside the stack but reads the whole sequence."""

from typing import Any

from torch import nn

from ..attachments.layout import Layout
from .attention import Shards


def pooler_of(stack: nn.Module) -> nn.Module | None:
    return stack._modules.get("pooler")


class WholePooler:
    """It gathers the pooler's input. A trial has shown that nothing runs after the pooler."""

    def __init__(self, pooler: nn.Module, layout: Layout) -> None:
        self.shards: Shards | None = None  # of the forward that is running now
        self._layout = layout
        self._handle = pooler.register_forward_pre_hook(self._gather, prepend=True)

    def remove(self) -> None:
        self._handle.remove()

    def _gather(self, pooler: nn.Module, args: Any) -> Any:
        shards, self.shards = self.shards, None
        if shards is None or shards.sharding is None:
            return None
        self._layout.is_sharded = False
        return shards.sharding.gather(args[0] * shards.verdict, 1), *args[1:]
