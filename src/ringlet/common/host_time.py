"""Two tools for code that runs on every call, where Python can take longer than the kernel."""

from typing import Any, TypeVar

T = TypeVar("T")
Key = TypeVar("Key")


class Memo(dict[Key, T]):
    """A bounded cache. Unlike with `lru_cache`, a value is built from more than its key holds, so
    that the key can be cheap and keep no tensor alive: `memo.get(key) or memo.keep(key, build())`.
    """

    def __init__(self, most: int = 1024) -> None:
        self._most = most

    def keep(self, key: Key, value: T) -> T:
        if len(self) >= self._most:
            self.clear()
        self[key] = value
        return value


def replaced(instance: T, **fields: Any) -> T:
    """`dataclasses.replace` without the constructor, which takes ten times as long."""
    copy = object.__new__(type(instance))
    copy.__dict__.update(instance.__dict__, **fields)
    return copy
