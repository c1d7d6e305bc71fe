import torch
from hypothesis import given
from hypothesis import strategies as st

from ringlet.kernels.common.dropout import Dropout, philox
from tests.support import oracle


def test_philox_gives_the_published_answer():
    """The known-answer vector of Random123 for ten rounds, on the digits of pi."""
    counter, key = (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344), (0xA4093822, 0x299F31D0)
    expected = [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1]
    ours = philox(torch.tensor(key[1] << 32 | key[0]), tuple(map(torch.tensor, counter)), 10)
    assert [int(x) for x in ours] == [int(x) for x in oracle.philox(key, counter, 10)] == expected


@given(st.integers(-(2**63), 2**63 - 1), st.tuples(*[st.integers(0, 39)] * 2), st.integers(0, 2))
def test_any_part_follows_the_documented_mapping(seed, corner, head):
    expected = oracle.dropout_factors(seed, 0.25, (2, 3, 40, 40)) > 0
    queries, keys = (range(start, 40) for start in corner)
    kept = Dropout(torch.tensor([seed]), 64).keep(2, range(head, 3), queries, keys)
    assert kept.equal(expected[:, head:, corner[0] :, corner[1] :])
