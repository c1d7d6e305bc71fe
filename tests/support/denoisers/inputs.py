"""The sizes and the pieces of input that the cases share."""

import torch

from tests.support.cases import noise

HEADS = {"num_attention_heads": 3, "attention_head_dim": 16}
WIDTH, TEXT_WIDTH = 48, 12
TIMESTEP = torch.tensor([0.3, 0.8])


def padding(length, dtype=torch.long):
    """The second sample's padding covers a rank's whole shard."""
    return (torch.arange(length) < torch.tensor([[length - 1], [2]]).clamp(min=1)).to(dtype)


def prompt(length, seed=2):
    return noise(2, length, TEXT_WIDTH, seed=seed)


def grid(rows, columns, axes=3):
    ids = torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).float()
    return torch.nn.functional.pad(ids, (1, axes - 3))


def residuals(tokens, count=2):
    return [noise(2, tokens, WIDTH, seed=10 + n) for n in range(count)]


def video(side, frames=3, channels=4, seed=1):
    """With patches of 1 x 2 x 2, a frame has `side` tokens."""
    return noise(2, channels, frames, 2, 2 * side, seed=seed)


def image(side, channels=4, seed=0):
    """With patches of 2 x 2, it has three rows of `side` tokens."""
    return noise(2, channels, 6, 2 * side, seed=seed)


def angles(tokens):
    """RoPE's cosines and sines."""
    turns = noise(tokens, 8).repeat_interleave(2, 1)
    return turns.cos(), turns.sin()
