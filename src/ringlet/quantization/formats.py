"""The two 8-bit formats: FP8, which users pass in, and the int8 rows of `quantize=True`.

Note [Int8 rows]
Each row of q, k or v is quantized to int8 values, which are padded with zeros to a multiple of 16
and followed by a tail of four fp32 words.

    | values ... | factor | norm | offset | 0 |

The real row is its values times its factor. A row needs nothing outside itself, so a quantized
tensor can be sliced, sent and joined like the original, and `hopper` reads it in place.

Before rounding, the keys lose their centre, which moves all of a query's scores by its offset.
Then q and k are turned by one Hadamard rotation, which keeps their dot products and spreads out any
channel that is far larger than the others.

Note [Groups of keys]
A factor for each key would cost `hopper` a multiplication for each score. So the 32 keys that one
thread meets in a run of 128 share their largest factor and norm: keys 8i + 2c and 8i + 2c + 1 are
in group c. Keys that have been sliced or joined are grouped afresh.
"""

import torch

FP8 = torch.float8_e4m3fn
FP8_MAX = torch.finfo(FP8).max

TAIL = 16  # bytes
KEY_RUN = 128  # see Note [Groups of keys]
SMALLEST = 1e-30  # that a row's largest value counts as, so that no factor is 0
SIGNS = 0x4D1B93E5  # flipped before rotating, so that a constant row is spread out too
