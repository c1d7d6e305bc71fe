"""One compiled kernel, and a way to launch it that skips Triton's lookups and launch hooks."""

import threading
from collections.abc import Callable, Iterable
from typing import Any

from ...common.compiling import compile_side_by_side
from ..compat import direct_launch, tensor_map_encoder


class UnalignedError(Exception):
    """TMA needs rows that are contiguous and start on multiples of 16 bytes."""


class Launcher:
    """After `load`, call `launch` on its device, with the grid's size and the kernel's arguments.

    Pointers may be addresses, which are quicker than tensors. A TMA descriptor is given as the
    values of `tensor_map`.
    """

    launch: Callable[..., None]

    def __init__(self, device: int, compile_kernel: Callable[[], Any]) -> None:
        self.device, self.compile, self.is_loaded = device, compile_kernel, False
        self._loading = threading.Lock()

    def load(self) -> None:
        with self._loading:
            if self.is_loaded:
                return
            # From Triton 3.8, a kernel is unloaded when its last reference goes.
            self._kernel = kernel = self.compile()
            self.launch = direct_launch(kernel, self.device)
            descriptors = getattr(kernel.metadata, "tensordesc_meta", None) or []
            self._encoders = [(tensor_map_encoder(x), x["elem_size"]) for x in descriptors]
            self.is_loaded = True

    def tensor_map(self, index: int, address: int, shape: Any, strides: Any) -> tuple[Any, ...]:
        """For the kernel's descriptor of that index, from [batch, tokens, heads, size]."""
        (batch, tokens, heads, size), (by_batch, by_token, by_head, last) = shape, strides
        encode, itemsize = self._encoders[index]
        if last != 1 or ((by_batch | by_token | by_head) * itemsize | address) & 15:
            raise UnalignedError
        shape, strides = (batch, heads, tokens, size), (by_batch, by_head, by_token, 1)
        return encode(address, shape, strides), *shape, *strides


def load_all(name: str, launchers: Iterable[Launcher]) -> None:
    """Compile and load those that aren't loaded yet, side by side."""
    if missing := [each for each in dict.fromkeys(launchers) if not each.is_loaded]:
        compile_side_by_side(name, missing[0].device, [each.load for each in missing])
