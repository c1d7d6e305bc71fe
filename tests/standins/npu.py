"""`torch_npu` 2.14, in the layout BSND."""

import torch

from tests.standins import core

OPEN = 2147483647
LONGEST = 2**20


def _visible(query, key, value, head_num, layout, mask, mode, before, after):
    assert layout == "BSND" and head_num == query.shape[2] <= 256 and key.shape == value.shape
    assert query.dtype == key.dtype == value.dtype != torch.float64
    (batch, queries), keys = query.shape[:2], key.shape[1]
    assert max(queries, keys) <= LONGEST
    if mask is None:  # Then the mode and the counts are ignored.
        return core.band(queries, keys, None, None)
    assert mask.dtype in (torch.bool, torch.uint8)
    if mode in (0, 1):
        outer = [(), (1, 1), (batch, 1), (batch, head_num)]
        assert mask.shape in [(*each, queries, keys) for each in outer]
        assert (before, after) == (OPEN, OPEN)
        visible = ~mask.bool()
    else:
        assert mode in (3, 4) and mask.equal(torch.ones(2048, 2048, dtype=mask.dtype).triu(1))
        visible = core.band(queries, keys, *((None, 0) if mode == 3 else (before, after)))
    assert visible.any(-1).all(), "The statistics of an empty row are undefined."
    return visible


def npu_fusion_attention(
    query,
    key,
    value,
    head_num,
    input_layout,
    pse=None,
    padding_mask=None,
    atten_mask=None,
    scale=1.0,
    keep_prob=1.0,
    pre_tockens=OPEN,
    next_tockens=OPEN,
    inner_precise=0,
    prefix=None,
    actual_seq_qlen=None,
    actual_seq_kvlen=None,
    sparse_mode=0,
    gen_mask_parallel=True,
    sync=False,
    softmax_layout="",
    sink=None,
    dropout_mask=None,
    seed=0,
    offset=0,
):
    assert pse is None and keep_prob == 1
    mask = atten_mask, sparse_mode, pre_tockens, next_tockens
    visible = _visible(query, key, value, head_num, input_layout, *mask)
    out, lse = core.forward(query, key, value, visible, scale)
    highest = (lse - 1.5)[..., None].repeat(1, 1, 1, 8)  # Neither statistic is the LSE alone.
    return (
        out.to(query.dtype),
        highest,
        torch.full_like(highest, 1.5).exp(),
        torch.empty(0),
        0,
        0,
        0,
    )


def npu_fusion_attention_grad(
    query,
    key,
    value,
    dy,
    head_num,
    input_layout,
    *,
    pse=None,
    padding_mask=None,
    atten_mask=None,
    softmax_max=None,
    softmax_sum=None,
    softmax_in=None,
    attention_in=None,
    scale_value=1.0,
    keep_prob=1.0,
    pre_tockens=OPEN,
    next_tockens=OPEN,
    inner_precise=0,
    seed=0,
    offset=0,
    numels=0,
    prefix=None,
    actual_seq_qlen=None,
    actual_seq_kvlen=None,
    sparse_mode=0,
    gen_mask_parallel=True,
    sync=False,
    softmax_layout="",
    sink=None,
):
    mask = atten_mask, sparse_mode, pre_tockens, next_tockens
    visible = _visible(query, key, value, head_num, input_layout, *mask)
    for statistic in (softmax_max, softmax_sum):
        assert statistic.shape == (len(query), head_num, query.shape[1], 8)
        assert statistic.dtype == torch.float32 and statistic.is_contiguous()
        assert statistic.isfinite().all() and (statistic == statistic[..., :1]).all()
    assert dy.dtype == attention_in.dtype == query.dtype
    lse = softmax_max[..., 0] + softmax_sum[..., 0].log()
    saved = dy, query, key, value, attention_in, lse
    return *core.backward(*saved, visible, scale_value), None, torch.empty(0)
