"""The collectives along one dimension of a mesh, on `torch.distributed`."""

import functools
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from .groups import alive

Transfers = Sequence[tuple[Tensor, int]]  # tensors, each with its peer


class Collectives:
    """One process group, or None for a rank on its own."""

    def __init__(self, group: "dist.ProcessGroup | None") -> None:
        self._group = None if group is None else weakref.ref(group)
        self.rank = 0 if group is None else group.rank()
        self.size = 1 if group is None else group.size()

    @property
    def group(self) -> Any:
        return None if self._group is None else alive(self._group)

    def all_to_all(self, flat: Tensor, sent: list[int], received: list[int]) -> Tensor:
        result = flat.new_empty(sum(received))
        dist.all_to_all_single(result, flat, received, sent, group=self.group)
        return result

    def start_all_to_all(
        self, flat: Tensor, sent: list[int], received: list[int]
    ) -> Callable[[], Tensor]:
        """The same, beside other work. Call the result to wait for it."""
        result = flat.new_empty(sum(received))
        work: Any = dist.all_to_all_single(result, flat, received, sent, self.group, async_op=True)

        def finish() -> Tensor:
            work.wait()
            return result

        return finish

    def all_gather(self, x: Tensor) -> Tensor:
        """Every rank's `x`, along a new first dimension."""
        result = x.new_empty((self.size, *x.shape))
        dist.all_gather(list(result.unbind()), x, group=self.group)
        return result

    def start(self, sends: Transfers, receives: Transfers) -> Callable[[], None]:
        """Start point-to-point transfers. Call the result before touching their tensors."""
        operations = [
            dist.P2POp(operation, x, group=self.group, group_peer=peer)
            for operation, transfers in ((dist.isend, sends), (dist.irecv, receives))
            for x, peer in transfers
        ]
        if operations and self._is_hccl:
            batches = _without_repeats(operations)
            pending = [work for batch in batches for work in dist.batch_isend_irecv(batch)]
        else:
            pending = dist.batch_isend_irecv(operations) if operations else []

        def finish() -> None:
            while pending:
                pending.pop().wait()
            operations.clear()  # They have kept the tensors alive until now.

        return finish

    @functools.cached_property
    def _is_hccl(self) -> bool:
        return "hccl" in dist.get_backend_config(self.group)


def _without_repeats(operations: list[dist.P2POp]) -> list[list[dist.P2POp]]:
    """Up to CANN 8.3, a batch can't have two sends to one rank, or two receives from one.

    The nth send to a peer goes into the nth batch, and so does that peer's nth receive.
    """
    batches: dict[int, list[dist.P2POp]] = defaultdict(list)
    seen: Counter[tuple[Any, int]] = Counter()
    for each in operations:
        batches[seen[each.op, each.peer]].append(each)
        seen[each.op, each.peer] += 1
    return list(batches.values())
