"""To and from 8 bits. Tensors are [batch, tokens, heads, size].

Note [Codes]
`quantize=True` turns each row of q, k or v into a code: int8 values, padded with zeros to a
multiple of 16, and then a tail of four fp32 words.

    | values ... | factor | norm | offset | 0 |

The row is its values times its factor. A code needs nothing outside itself, so it can be sliced,
sent and joined like the tensor that it stands for, and `hopper` reads it in place.

Before rounding, the keys lose their centre, which moves all of a query's scores by its offset.
Then q and k are turned by one Hadamard rotation, which keeps their products and spreads out any
channel that is far larger than the others.

Note [Groups of keys]
A factor for each key would cost `hopper` a multiplication for each score. So the 32 keys that one
thread meets in a run of 128 share their largest factor and norm: keys 8i + 2c and 8i + 2c + 1 are
in group c. Codes that have been sliced or joined are grouped afresh.
"""

from .codes import KEY_RUN, TAIL, decode, encode, offsets, regroup, times

__all__ = ["KEY_RUN", "TAIL", "decode", "encode", "offsets", "regroup", "times"]
