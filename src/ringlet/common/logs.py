"""Messages that a process logs only the first time."""

import functools
import logging


@functools.cache
def inform_once(message: str) -> None:
    logging.getLogger("ringlet").info(message)


@functools.cache
def warn_once(message: str) -> None:
    logging.getLogger("ringlet").warning(message)
