"""The portable kernel's own edges: tile borders, head sizes and dtypes."""

import pytest
import torch

from tests.support.cases import GPU, Case, each_option, noise, offsets

pytest.importorskip("triton")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPES = [torch.float16, torch.float32, pytest.param(torch.bfloat16, marks=GPU)]


def check(dtype=torch.float16, **arguments):
    Case(**arguments, backend="triton", device=DEVICE, dtype=dtype).check()


# With tiles as narrow as they could be, ptxas would miscompile (40, 24): see `tile_widths`.
SIZES = [(1, 3), (24, 100), (40, 24), (128, 128), (256, 256), (512, 512)]


@pytest.mark.parametrize("sizes", SIZES, ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_head_sizes(dtype, sizes):
    check(dtype, queries=37, size=sizes[0], value_size=sizes[1], options={"causal": True})


LONG = {
    "causal": {"causal": True},
    "window": {"window": (270, 3)},
    "packed": {"cu_seqlens_q": offsets(0, 5, 300, 300, 390), "causal": True},
    "padding": {"key_mask": ((torch.arange(401) > 70) & (torch.arange(401) < 333))[None]},
    "gaps": {"key_mask": noise(1, 401) > -2},
}


@pytest.mark.parametrize("mask", LONG)
def test_ranges_with_interior_edge_and_skipped_tiles(mask):
    check(queries=401, heads=2, kv_heads=1, options=LONG[mask])


def test_a_masks_gradient_from_one_query_whose_tile_starts_before_it():
    # The causal mask leaves one query for the kernel, at position 5. Dropout aligns its tile to 0.
    options = {"causal": True, "mask": noise(8, 1, 1), "dropout_p": 0.1, "seed": torch.tensor([1])}
    check(queries=6, keys=1, heads=8, options=options | {"sinks": noise(8)})


@GPU
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_option_at_once_over_many_tiles(dtype):
    check(dtype, **each_option(tokens=777)["everything"], size=128)
