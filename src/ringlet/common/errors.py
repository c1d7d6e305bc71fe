"""Ringlet's own exception."""


class UnsupportedError(NotImplementedError):
    """The call is well formed, but the chosen backend, model or machine can't run it."""
