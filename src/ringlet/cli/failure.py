"""How a failure reads on the command line."""

# Bad input, missing files or packages, and failures of devices or peers. The rest are bugs.
EXPECTED = (ValueError, TypeError, RuntimeError, OSError, ImportError)


def one_line(error: BaseException) -> str:
    text = " ".join(str(error).split())
    return text if isinstance(error, EXPECTED) and text else f"{type(error).__name__}: {text}"
