"""The rewrites that a diffusers model's blocks get: the general ones, FLUX's own, and grouping."""

import torch

from ...compiler import rewrites
from ...compiler.fx_nodes import aten, convert
from ...compiler.grouped_linears import group_linears
from .rope_fusion import fuse_pack, fuse_rope
from .split_gemm import split_gemm

REWRITES = [
    *rewrites.REWRITES,
    (aten.mm.default, split_gemm),
    (torch.ops.ringlet.cat_in_parts.default, fuse_pack),
    (convert, fuse_rope),
    ("output", group_linears),
]
