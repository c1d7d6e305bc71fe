"""Where a vendor's module comes from."""

import contextlib
import importlib
import importlib.util
from dataclasses import dataclass
from typing import Any


class MissingError(Exception):
    """Its message says why a module can't be had, and how to get it."""


@dataclass(frozen=True)
class Package:
    modules: tuple[str, ...]  # its names, the newest first
    advice: str  # how to install or upgrade it

    def load(self) -> Any:
        errors = []
        for name in self.modules:
            try:
                return importlib.import_module(name)
            except Exception as error:  # A build for another torch or CUDA can fail in any way.
                errors.append(error)
        broken = [error for error in errors if not isinstance(error, ModuleNotFoundError)]
        raise MissingError(f"it doesn't load ({(broken or errors)[0]}); {self.advice}")

    def check_offline(self) -> None:
        self.load()


@dataclass(frozen=True)
class Hub:
    repository: str
    version: int
    submodule: str | None = None
    earlier: "Hub | None" = None  # A machine may hold only that one, or have no build of this one.

    @property
    def advice(self) -> str:
        return f"version {self.version} of {self.repository} is pinned, so use the vendor's package"

    def load(self) -> Any:
        self.check_offline()
        try:
            kernels = importlib.import_module("kernels")
            module = kernels.get_kernel(self.repository, version=self.version)
            return getattr(module, self.submodule) if self.submodule else module
        except Exception as error:
            if self.earlier:
                with contextlib.suppress(MissingError):
                    return self.earlier.load()
            cause = " ".join(str(error).split())[:300]
            raise MissingError(
                f"version {self.version} of {self.repository} doesn't load from the Hub ({cause}); "
                f"if the Hub is out of reach, set LOCAL_KERNELS={self.repository}=FOLDER"
            ) from error

    def check_offline(self) -> None:
        if importlib.util.find_spec("kernels") is None:
            raise MissingError("it needs the `kernels` library; run `pip install 'ringlet[hub]'`")
