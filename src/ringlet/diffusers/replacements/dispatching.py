"""What the replacements share: where a rank's tokens lie, and calling the dispatcher."""

from typing import Any

import torch.nn.functional as F
from diffusers.models.attention_dispatch import dispatch_attention_fn
from torch import Tensor

from ...dispatch.sdpa_watchers import watchers
from ...parallel.mesh import SINGLE_DEVICE
from ...parallel.sharding import Sharding


class Dispatching:
    _attention_backend: Any = None
    _parallel_config: Any = None

    def sharding_of(self, tokens: Tensor) -> Sharding:
        site = self._parallel_config
        sharding = None if site is None else site.key_sharding(tokens)
        return sharding or Sharding(SINGLE_DEVICE, tokens.shape[1])

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Any = None, site: Any = None, **options: Any
    ) -> Any:
        """Without a site, the call involves no other rank."""
        route = {"backend": self._attention_backend, "parallel_config": site}
        return dispatch_attention_fn(q, k, v, mask, attention_kwargs=options, **route)


def start_of(sharding: Sharding) -> int:
    [(start, _)] = sharding._bounds
    return start


def on_own_queries(attend: Any, q: Tensor, sharding: Sharding) -> Tensor:
    """`attend` takes queries and the position of the first. A watcher must be shown them all."""
    if watchers():
        return sharding.split(attend(sharding.gather(q, 1), 0), 1)
    return attend(q, start_of(sharding))


class Frames:
    """The frames that some consecutive tokens touch, as a batch of whole frames."""

    def __init__(self, start: int, tokens: int, size: int) -> None:
        self.first, self.stop = start // size, -(-(start + tokens) // size)
        self._before, self._tokens, self._size = start % size, tokens, size

    def as_batch(self, x: Tensor) -> Tensor:
        after = (self.stop - self.first) * self._size - self._before - self._tokens
        padded = F.pad(x, (0, 0, 0, 0, self._before, after))
        return padded.unflatten(1, (-1, self._size)).flatten(0, 1)

    def as_tokens(self, x: Tensor) -> Tensor:
        frames = x.unflatten(0, (-1, self.stop - self.first))
        return frames.flatten(1, 2).narrow(1, self._before, self._tokens)
