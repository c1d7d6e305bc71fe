"""The rewrites that any transformer's blocks get, in the order in which they are applied."""

from .fp8_inputs import fuse_gelu_and_quantizing, share_fp8_input
from .fx_nodes import aten, convert
from .gemm_epilogues import fuse_gelu, move_bias
from .symbolic_sizes import read_size_early
from .ulysses_pack import pack_in_parts

REWRITES = [
    (aten.sym_size.int, read_size_early),
    (aten._scaled_mm.default, fuse_gelu_and_quantizing),
    (aten._scaled_mm.default, share_fp8_input),
    (convert, fuse_gelu),
    (aten.addmm.default, move_bias),
    (aten.cat.default, pack_in_parts),
]
