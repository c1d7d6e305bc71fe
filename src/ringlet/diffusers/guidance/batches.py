"""Cutting a call's arguments into those of some of its samples."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from . import known_models as known

_BATCH_DIMENSIONS = {"encoder_hidden_states_llama3": 1}  # HiDream's has the layers first.
_LISTS_OF_SAMPLES = {"x", "cap_feats"}


class _Unknown(Exception):
    """Nothing says whether an argument carries the batch."""


class Batch:
    """`size` is 1 unless every argument is known to carry the batch, or known not to."""

    def __init__(self, kind: str | None, given: dict[str, Any]) -> None:
        self._kind, self._given, self.size = kind, given, 1
        first: Any = next(iter(given.values()), None)
        if kind in known.SAMPLEWISE and (isinstance(first, list) or getattr(first, "ndim", 0) > 0):
            self.size = max(len(first), 1)
        if self.size > 1:
            try:
                self._map("", given, lambda x, dim: x)
            except _Unknown:
                self.size = 1

    def samples(self, part: int, parts: int) -> range:
        return range(part * self.size // parts, (part + 1) * self.size // parts)

    def arguments_of(self, samples: range) -> dict[str, Any]:
        def cut(x: Any, dim: int) -> Any:
            if isinstance(x, list):
                return x[samples.start : samples.stop]
            frames = x.shape[dim] // self.size
            return x.narrow(dim, samples.start * frames, len(samples) * frames)

        return self._map("", self._given, cut)

    def _map(self, name: str, x: Any, cut: Callable[[Any, int], Any]) -> Any:
        if isinstance(x, Tensor):
            return self._map_tensor(name, x, cut)
        if type(x) is dict:
            return {key: self._map(key, value, cut) for key, value in x.items()}
        if not isinstance(x, (list, tuple, dict)) or name in known.OPTIONS:
            return x
        if self._kind in known.TAKE_LISTS:
            is_flat = isinstance(x, list) and all(isinstance(y, Tensor) for y in x)
            if name in _LISTS_OF_SAMPLES and is_flat and len(x) == self.size:
                return cut(x, 0)
        elif type(x) in (list, tuple) and all(isinstance(y, (Tensor, list, tuple)) for y in x):
            return type(x)(self._map(name, y, cut) for y in x)
        raise _Unknown

    def _map_tensor(self, name: str, x: Tensor, cut: Callable[[Any, int], Any]) -> Any:
        if x.numel() == 1 or x.dim() in known.TABLES.get(name, ()):
            return x
        dim = _BATCH_DIMENSIONS.get(name, 0)
        if (name in known.BATCHED or name in _BATCH_DIMENSIONS) and x.dim() > dim:
            length = x.shape[dim]
            if length == self.size or (self._kind in known.FOLD_FRAMES and length % self.size == 0):
                return cut(x, dim)
        if name == "image_rotary_emb" and x.dim() and len(x) == 1:
            return x
        raise _Unknown
