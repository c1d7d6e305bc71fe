"""The speeds that projections and choices rest on. Those of links are assumed until measured."""

from typing import NamedTuple

# Fitted to `ringlet bench flux-1024 --model` on one H100, in bf16.
ATTENTION_FLOPS = 750e12
DENSE_FLOPS = 630e12  # GEMMs, with the compiled elementwise work between them
LAYER_SECONDS = 75e-6  # what a layer costs however few its tokens, such as reading its weights
KERNEL_SECONDS = 10e-6  # starting and draining one attention kernel

SM_COUNT = 132
_MEMORY_BYTES, _TILE_ROWS = 2.5e12, 128  # in a second; the queries of a work tile

# Assumed.
TRANSFER_SECONDS = 15e-6  # the latency of one collective
_BYTES_BY_SM = 20e9  # what NCCL moves in a second with each one that it gets


class Topology(NamedTuple):
    """The bytes that one rank sends in a second. The defaults are NVLink 4 and 400 Gb/s a GPU."""

    inside_node: float = 300e9
    between_nodes: float = 40e9
    node_size: int = 8

    def among(self, neighbours: int) -> float:
        """The speed of the slowest link, when ranks form groups of so many neighbours."""
        return self.inside_node if self.node_size % neighbours == 0 else self.between_nodes


def spare_for(size: float, seconds: float) -> int:
    """The SMs that NCCL needs to move so many bytes while a kernel runs so long.

    A persistent kernel would otherwise hold them all, and the transfer would wait for its end.
    """
    spare = 2
    while spare < 16 and spare * _BYTES_BY_SM * seconds < size:
        spare += 2
    return spare


def beside_transfer(compute: float, size: float, speed: float) -> tuple[float, float]:
    """The seconds of a kernel and of a transfer, when they run side by side."""
    spare = spare_for(size, compute)
    speed = min(speed, spare * _BYTES_BY_SM)
    return compute * SM_COUNT / (SM_COUNT - spare), size / speed


def ring_step_overhead(compute: float, queries: int, head_size: int) -> float:
    """A ring's step has no Stream-K, so on average half of its last wave is idle.

    It also reads and writes the fp32 result that it merges with. `queries` counts all heads'.
    """
    waves = max(queries / _TILE_ROWS / SM_COUNT, 1)
    return compute / waves / 2 + 2 * 4 * queries * head_size / _MEMORY_BYTES


def ulysses_seconds(compute: float, size: float, speed: float, groups: int) -> float:
    """With several groups of heads, only one group's share of the shorter activity isn't hidden."""
    compute, transfer = (
        beside_transfer(compute, size, speed) if groups > 1 else (compute, size / speed)
    )
    compute += groups * KERNEL_SECONDS
    transfer += 2 * groups * TRANSFER_SECONDS
    return max(compute, transfer) + min(compute, transfer) / groups


def best_groups(compute: float, size: float, speed: float, kv_heads: int) -> int:
    """Into how many groups to divide a rank's heads."""
    best, least = 1, ulysses_seconds(compute, size, speed, 1)
    for groups in (2, 3, 4):
        if kv_heads % groups == 0:
            # A gain on paper has to be clear, since the figures behind it are rough.
            seconds = ulysses_seconds(compute, size, speed, groups)
            if 1.03 * seconds < least:
                best, least = groups, seconds
    return best
