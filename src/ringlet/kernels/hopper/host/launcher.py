"""One compiled kernel, and a way to launch it that skips Triton's lookups and launch hooks."""

import threading
from collections.abc import Callable, Iterable
from typing import Any

import triton
from torch import Tensor

from ....common.host_time import Memo
from ....common.memory import has_aligned_rows
from ....quantization import TAIL
from ...common.compiling import compile_side_by_side
from ..compat import encode_tensor_map, taking_tensor_maps


class Launcher:
    """Call it with a grid size and the kernel's arguments, on its device, once it is loaded.

    Pointers may be addresses, which are quicker than tensors.
    """

    def __init__(self, device: int, compile_kernel: Callable[[], Any]) -> None:
        self.device, self.compile, self.is_loaded = device, compile_kernel, False
        self._loading = threading.Lock()
        self._tensor_maps: Memo[Any, list[Any]] = Memo()

    def load(self) -> None:
        with self._loading:
            if self.is_loaded:
                return
            # From Triton 3.8, a kernel is unloaded when its last reference goes.
            self._kernel = kernel = self.compile()
            self._descriptors: Any = getattr(kernel.metadata, "tensordesc_meta", None)
            self._run = taking_tensor_maps(kernel.run) if self._descriptors else kernel.run
            self._fixed = kernel.function, kernel.packed_metadata, None, None, None
            self._stream_of = triton.runtime.driver.active.get_current_stream
            self.is_loaded = True

    def __call__(self, programs: int, *arguments: Any) -> None:
        self._run(programs, 1, 1, self._stream_of(self.device), *self._fixed, *arguments)

    def tensor_maps(self, *tensors: Tensor) -> list[Any]:
        """The arguments for the kernel's TMA descriptors, or none if a tensor's rows are unaligned.

        A map holds only an address and a geometry, and torch's allocator repeats those.
        """
        arguments = []
        for index, x in enumerate(tensors):
            key = index, x.data_ptr(), x.shape, x.stride()
            if (encoded := self._tensor_maps.get(key)) is None:
                if not has_aligned_rows(x):
                    return []
                encoded = self._tensor_maps.keep(key, self._encode(x, *key[2:], index))
            arguments += encoded
        return arguments

    def _encode(self, x: Tensor, shape: Any, strides: Any, index: int) -> list[Any]:
        batch, tokens, heads, size = shape
        if not x.is_floating_point():  # Of int8 rows, TMA sees the values alone.
            size -= TAIL
        heads_first = (batch, heads, tokens, size), (strides[0], strides[2], strides[1], 1)
        return encode_tensor_map(x, *heads_first, self._descriptors[index])


def load_all(name: str, launchers: Iterable[Launcher]) -> None:
    """Compile and load those that aren't loaded yet, side by side."""
    if missing := [each for each in dict.fromkeys(launchers) if not each.is_loaded]:
        compile_side_by_side(name, missing[0].device, [each.load for each in missing])
