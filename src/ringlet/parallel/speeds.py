"""The speeds that projections and choices rest on. Those of links are assumed until measured."""

from typing import NamedTuple

# Measured on one H100, in bf16.
ATTENTION_FLOPS = 750e12
DENSE_FLOPS = 600e12  # matrix products, with the compiled elementwise work between them
LAYER_SECONDS = 130e-6  # what a layer costs however few its tokens, such as reading its weights
KERNEL_SECONDS = 10e-6  # starting and draining one attention kernel

MULTIPROCESSORS = 132
# NCCL runs on multiprocessors, and a persistent kernel would hold them all until it ended.
SPARE_MULTIPROCESSORS = 8
SLOWDOWN_BESIDE_TRANSFER = MULTIPROCESSORS / (MULTIPROCESSORS - SPARE_MULTIPROCESSORS)

TRANSFER_SECONDS = 15e-6  # Assumed: the latency of one collective.


class Links(NamedTuple):
    """The bytes that one rank sends in a second. The defaults are NVLink 4 and 400 Gb/s a GPU."""

    inside_node: float = 300e9
    between_nodes: float = 40e9
    node_size: int = 8

    def among(self, neighbours: int) -> float:
        """The speed of the slowest link, when ranks are dealt into groups of so many neighbours."""
        return self.inside_node if self.node_size % neighbours == 0 else self.between_nodes


def ulysses_seconds(compute: float, transfer: float, groups: int) -> float:
    """With several groups of heads, only one group's share of the shorter activity isn't hidden."""
    if groups > 1:
        compute *= SLOWDOWN_BESIDE_TRANSFER
    compute += groups * KERNEL_SECONDS
    transfer += 2 * groups * TRANSFER_SECONDS
    return max(compute, transfer) + min(compute, transfer) / groups


def best_groups(compute: float, transfer: float, kv_heads: int) -> int:
    """Into how many groups to divide a rank's heads."""
    best = 1
    for groups in (2, 3, 4):
        if kv_heads % groups == 0:
            # A gain on paper has to be clear, since the figures behind it are rough.
            seconds = 1.03 * ulysses_seconds(compute, transfer, groups)
            best = groups if seconds < ulysses_seconds(compute, transfer, best) else best
    return best
