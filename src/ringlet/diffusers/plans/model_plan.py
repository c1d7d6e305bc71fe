"""The form of a model's plan."""

from typing import NamedTuple


class ModelPlan(NamedTuple):
    # The sequences, in the order in which attention joins them. Each maps arguments of `forward`
    # to their token dimension; its first argument is required, and gives its length.
    streams: dict[str, dict[str, int]]
    output: tuple[str, int]  # the output's stream and token dimension
    processors: tuple[str, ...]  # the attention processors known to mix tokens only in attention
