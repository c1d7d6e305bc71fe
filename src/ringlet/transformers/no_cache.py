"""What a parallel forward returns in place of the cache that the config's `use_cache` asks for."""

from typing import Any, NoReturn

from torch.utils._pytree import register_pytree_node
from transformers.cache_utils import Cache

from ..common.errors import UnsupportedError


class NoCache(Cache):
    """With None in its place, the next call would take its token for a whole prompt."""

    def __init__(self) -> None:
        self.layer_class_to_replicate, self.offloading = None, False

    def __repr__(self) -> str:
        return "NoCache()"

    @property
    def layers(self) -> Any:
        self.refuse()

    def refuse(self) -> NoReturn:
        raise UnsupportedError(
            "This cache is from a parallel forward that wasn't given use_cache, and so kept no "
            "keys or values. Pass use_cache=True in the call that reads the prompt."
        )


NO_CACHE = NoCache()
# It has no leaves, so a CUDA graph may return it.
register_pytree_node(NoCache, lambda _: ([], None), lambda *_: NO_CACHE)


def with_no_cache(output: Any) -> Any:
    """A decoder's output, with NO_CACHE where the untouched model has its cache."""
    if isinstance(output, tuple):
        return output[0], NO_CACHE, *output[1:]
    name = "past_key_values" if "past_key_values" in output.__dataclass_fields__ else "cache"
    return type(output)(**output, **{name: NO_CACHE})
