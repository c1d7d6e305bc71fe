"""The collectives along one dimension of a mesh, on `torch.distributed`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

Transfers = Sequence[tuple[Tensor, int]]  # tensors, each with its peer


class Collectives:
    """One process group, or None for a rank on its own."""

    def __init__(self, group: "dist.ProcessGroup | None") -> None:
        self.group = group
        self.rank = 0 if group is None else group.rank()
        self.size = 1 if group is None else group.size()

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
        pending = dist.batch_isend_irecv(operations) if operations else []

        def finish() -> None:
            while pending:
                pending.pop().wait()
            operations.clear()  # They have kept the tensors alive until now.

        return finish
