"""Draw the figures of docs/sparsity.md.

python -m benchmarks.sparse_figures FOLDER DINOV2.pt SMOLLM2.pt   # from `benchmarks.activations`
"""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch
from torch import Tensor

import ringlet
from benchmarks.activations import PATCHES
from ringlet.diffusers.sparsity.tiles import Grid, tile_order
from ringlet.masks import router
from ringlet.masks.varlen import Packing
from ringlet.shapes.model import ShapesPipeline

_COLOURS = {"hidden": "white", "summarized": "#f6d9a8", "computed in full": "#1f4e79"}
_PROMPTS = "a red circle", "a blue square", "a green triangle"
_SPARSITIES, _PIXELS = (0.0, 0.5, 0.8, 0.9), 512


def routed(q: Tensor, k: Tensor, causal: bool) -> Tensor:
    """One head's blocks at a sparsity of 0.8, as indices into `_COLOURS`."""
    tokens, ends = len(q), torch.tensor([0, len(q)])
    q, k = (torch.cat([x, x * x], 1) for x in (q.double() / q.shape[1] ** 0.5, k.double()))
    q, k = (x.view(1, -1, router.BLOCK, 1, x.shape[1]).mean(2) for x in (q, k))
    rule = router.Rule(0.8, (), tokens, tokens, Packing(ends, ends, None, 0) if causal else None)
    keep, summarized = router.choose(q, k, k[..., 0] * 0, rule, [range(q.shape[1])])
    return (2 * keep + summarized)[0, 0]


def draw_masks(file: Path, dinov2: str, smollm2: str) -> None:
    row, column = torch.arange(64)[:, None], torch.arange(64)
    in_tiles, picture, text = tile_order(Grid(1, *PATCHES)) + 1, *map(torch.load, (dinov2, smollm2))
    is_near = ((row // 8 - column // 8).abs() <= 1) & ((row % 8 - column % 8).abs() <= 1)
    panels = {
        "causal=True and a window": 2 * ((column <= row) & (column > row - 12)),
        "A BlockSparseMask": 2 * (is_near | (column < 2)),
        "sparsity=0.8 on DINOv2": routed(*(picture[x][2, in_tiles, 0] for x in "qk"), False),
        "sparsity=0.8 on SmolLM2": routed(*(text[x][2, :, 0] for x in "qk"), True),
    }
    figure, axes = plt.subplots(1, len(panels), figsize=(10, 3.1), layout="constrained")
    for axis, (title, blocks) in zip(axes, panels.items(), strict=True):
        axis.imshow(blocks, cmap=ListedColormap([*_COLOURS.values()]), vmin=0, vmax=2)
        axis.set(xticks=[], yticks=[], xlabel="keys", ylabel="queries")
        axis.set_title(title, fontsize=10)
    legend = [Patch(facecolor=x, edgecolor="grey", label=name) for name, x in _COLOURS.items()]
    figure.legend(handles=legend[::-1], loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(file, dpi=100)


def draw_pictures(file: Path) -> None:
    pipeline = ShapesPipeline.trained()
    pipeline.set_progress_bar_config(disable=True)
    figure, axes = plt.subplots(len(_PROMPTS), len(_SPARSITIES), figsize=(7, 5.5), layout="tight")
    dense = {}
    for sparsity, column in zip(_SPARSITIES, axes.T, strict=True):
        ringlet.set_attention_backend(pipeline, "cpu", sparsity=sparsity)
        differences = []
        for prompt, axis in zip(_PROMPTS, column, strict=True):
            [image] = pipeline(prompt, torch.manual_seed(0), _PIXELS, _PIXELS).images
            differences.append(255 * np.abs(image - dense.setdefault(prompt, image)).mean())
            axis.imshow(image)
            axis.set(xticks=[], yticks=[])
        column[0].set_title(f"sparsity={sparsity}" if sparsity else "dense", fontsize=10)
        print(f"At {sparsity}, pixels differ by {np.mean(differences):.1f} of 255.")
    figure.savefig(file, dpi=80)


if __name__ == "__main__":
    draw_masks(Path(sys.argv[1], "masks.png"), *sys.argv[2:])
    draw_pictures(Path(sys.argv[1], "sparse-shapes.png"))
