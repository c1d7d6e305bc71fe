"""The owner's stand-ins for the pipeline on the ranks, and for its parts."""

import operator
from collections.abc import Callable
from typing import Any

from .driver import Callback, Driver, OnRanks
from .messages import PIPELINE, Handle

_CALLBACKS = "callback_on_step_end", "callback"


class Proxy(OnRanks):
    """An object on the ranks. Calling it, or setting an attribute, does so on every rank."""

    _driver: Driver

    def __init__(self, driver: Driver, handle: Handle) -> None:
        vars(self).update(_driver=driver, _handle=handle)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        for name in _CALLBACKS:
            # Those of diffusers' own classes are read by the pipeline, so they run beside it.
            if callable(given := kwargs.get(name)) and not hasattr(given, "tensor_inputs"):
                kwargs[name] = Callback(given)
        return self._driver.request(self, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("__", "_ipython_", "_repr_")):  # Probes mustn't queue behind a request.
            raise AttributeError(name)
        return self._driver.request(getattr, (self, name), {}, keeps=True)

    def __setattr__(self, name: str, value: Any) -> None:
        self._driver.request(setattr, (self, name, value), {})

    def __getitem__(self, key: Any) -> Any:
        return self._driver.request(operator.getitem, (self, key), {}, keeps=True)

    def __reduce__(self) -> Any:
        raise TypeError("A launched pipeline can't be copied or pickled. Call save_pretrained.")

    def _ringlet_on_ranks(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Ringlet's calls that take a model look for this."""
        return self._driver.request(function, (self, *args), kwargs)


class LaunchedPipeline(Proxy):
    """What `ringlet.launch` returns. It is used as the pipeline is, from any thread."""

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `function(pipeline, *args, **kwargs)` on every rank, and return rank 0's result."""
        return self._ringlet_on_ranks(function, *args, **kwargs)

    def cancel(self) -> None:
        """Stop the running request after its step. Its caller gets a `CancelledError`."""
        self._driver.cancel()

    def close(self) -> None:
        """End the ranks. So does the end of the program, or of the last use of this object."""
        self._driver.close()

    def set_progress_bar_config(self, **options: Any) -> None:
        """Those of tqdm. The bar is drawn in the calling thread."""
        self._driver.bar_config = options

    def __enter__(self) -> "LaunchedPipeline":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<launched pipeline{', ended' * self._driver.has_ended}>"


def proxy_for(driver: Driver, handle: Handle) -> Proxy:
    return (LaunchedPipeline if handle == PIPELINE else Proxy)(driver, handle)
