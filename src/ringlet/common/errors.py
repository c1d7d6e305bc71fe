"""Ringlet's own exception, and how a failure reads in one line."""

# Bad input, missing files or packages, and failures of devices or peers. The rest are bugs.
EXPECTED = (ValueError, TypeError, RuntimeError, OSError, ImportError)


class UnsupportedError(NotImplementedError):
    """The call is well formed, but the chosen backend, model or machine can't run it."""


def one_line(error: BaseException) -> str:
    text = " ".join(str(error).split())
    return text if isinstance(error, EXPECTED) and text else f"{type(error).__name__}: {text}"
