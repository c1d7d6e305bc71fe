"""The words that the model knows, and pictures of them."""

import re

import torch
from torch import Tensor

COLOURS = {
    "red": (220, 40, 40),
    "orange": (245, 140, 30),
    "yellow": (245, 215, 40),
    "green": (40, 165, 70),
    "blue": (40, 90, 220),
    "purple": (140, 60, 190),
}
SHAPES = ("circle", "square", "triangle", "ring", "cross")
WORDS = (*COLOURS, *SHAPES)
_BACKGROUND = (240, 240, 240)


def read_prompt(prompt: str) -> Tensor:
    """[1, 2]: the places of its colour and its shape among the words."""
    words = [word for word in re.findall(r"\w+", prompt.lower()) if word not in ("a", "an", "the")]
    if len(words) != 2 or words[0] not in COLOURS or words[1] not in SHAPES:
        raise ValueError(
            f"prompt is {prompt!r}, but the built-in model knows only a colour "
            f"({', '.join(COLOURS)}) and then a shape ({', '.join(SHAPES)}). For anything else, "
            "name a real model, such as black-forest-labs/FLUX.1-schnell."
        )
    return torch.tensor([[WORDS.index(word) for word in words]])


def random_pictures(count: int, size: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Pictures, [count, 3, size, size] from -1 to 1, and their prompts."""
    device = generator.device
    colour, shape, left, top, scale = torch.rand(5, count, device=device, generator=generator)
    colour, shape = (colour * len(COLOURS)).long(), (shape * len(SHAPES)).long()
    radius = (0.24 + 0.08 * scale)[:, None, None]
    across = (torch.arange(size, device=device) + 0.5) / size
    x = (across - (0.42 + 0.16 * left)[:, None, None]) / radius
    y = (across[:, None] - (0.42 + 0.16 * top)[:, None, None]) / radius
    centre, box = torch.hypot(x, y), torch.maximum(x.abs(), y.abs())
    distances = [  # from each shape's edge, in radii; negative inside
        centre - 1,
        box - 0.9,
        torch.maximum(y - 0.8, 0.866 * x.abs() - 0.5 * y - 0.55),
        (centre - 0.8).abs() - 0.25,
        torch.maximum(box - 1.05, torch.minimum(x.abs(), y.abs()) - 0.33),
    ]
    distance = torch.stack(distances)[shape, torch.arange(count, device=device)]
    covered = (0.5 - distance * radius * size).clamp(0, 1)[:, None]
    palette = torch.tensor([*COLOURS.values(), _BACKGROUND], device=device)[..., None, None]
    pictures = covered * palette[colour] + (1 - covered) * palette[-1]
    return pictures / 127.5 - 1, torch.stack([colour, len(COLOURS) + shape], 1)
