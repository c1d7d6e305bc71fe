"""The bench's call of FA4 on a block mask, against an imitation of flash-attn-4 4.0.0b36."""

from collections import namedtuple
from types import SimpleNamespace

import pytest
import torch

import ringlet
from ringlet.cli.bench import baselines
from tests.support.cases import noise

Lists = namedtuple(
    "Lists",
    "mask_block_cnt mask_block_idx full_block_cnt full_block_idx cu_total_m_blocks "
    "cu_block_idx_offsets block_size",
    defaults=[None] * 5,
)
Q, MASK = noise(1, 256, 2, 8), ringlet.BlockSparseMask(noise(1, 2, 2, 4) > 0, (128, 64))


def package_with(function):
    block_sparsity = SimpleNamespace(BlockSparseTensorsTorch=Lists)
    return SimpleNamespace(flash_attn_func=function, block_sparsity=block_sparsity)


def test_both_passes_get_the_kept_blocks_in_order():
    def flash_attn_func(q, k, v, block_sparse_tensors=None, block_sparse_tensors_bwd=None):
        return [block_sparse_tensors, block_sparse_tensors_bwd], None

    found = baselines._flash4(package_with(flash_attn_func), Q, Q, mask=MASK)(Q, Q, Q)
    for lists, keep in zip(found, (MASK.keep, MASK.keep.mT), strict=True):
        assert all(x.dtype == torch.int32 and x.is_contiguous() for x in lists[:4])
        assert lists.block_size == (128, 64) and not lists.mask_block_cnt.any()
        assert (lists.full_block_cnt.shape, lists.full_block_idx.shape) == (
            keep.shape[:3],
            keep.shape,
        )
        rows = zip(lists.full_block_cnt.flatten(), lists.full_block_idx.flatten(0, 2), strict=True)
        listed = [indices[:count].tolist() for count, indices in rows]
        assert listed == [row.nonzero()[:, 0].tolist() for row in keep.flatten(0, 2)]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"mask": MASK}, "this version takes no block mask"),
        ({"mask": MASK, "causal": True}, "no causal"),
        ({"mask": noise(256, 256)}, "no mask"),
    ],
)
def test_what_it_would_drop_is_refused(options, words):
    package = package_with(lambda q, k, v, block_sparse_tensors=None: None)
    with pytest.raises(ringlet.UnsupportedError, match=words):
        baselines._flash4(package, Q, Q, **options)
