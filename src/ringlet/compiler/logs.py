"""Warnings that are logged once for a model, also from a block that Dynamo is tracing."""

import logging

import torch

from ..attachments.tracing import while_tracing
from ..common.named import Named


class Log(Named):
    def __init__(self, subject: str) -> None:
        super().__init__()
        self._subject = subject
        self._said: set[str] = set()

    def say(self, message: str) -> None:
        if torch.compiler.is_compiling():
            while_tracing(self.name, "_say", message)
        else:
            self._say(message)

    def _say(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            logging.getLogger("ringlet").warning(f"{self._subject} {message}.")
