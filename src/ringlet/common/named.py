"""Objects that are found by name, for custom ops and Dynamo, which can pass on only constants."""

import itertools
import weakref
from typing import Any

BY_NAME: "weakref.WeakValueDictionary[str, Any]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


class Named:
    """A copy gets a name of its own."""

    def __init__(self) -> None:
        self.name = f"object{next(_numbers)}"
        BY_NAME[self.name] = self

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        Named.__init__(self)
