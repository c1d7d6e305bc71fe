"""Which tensors hold a shard's tokens, and in which dimension."""

from torch import Tensor


class Layout:
    """One model's guards and dropouts share it."""

    def __init__(self, rank: int, ranks: int) -> None:
        self.rank, self.ranks = rank, ranks
        self.is_sharded = True  # in the forward, or its recomputation, that is running now
        self.length: int | None = None  # of the whole sequence, if there is one and it is known
        self.in_trial = False
        # A decoder's experts get [tokens, features], and a denoiser's modulation [batch, features].
        self.rows_are_tokens = False
        self.head_counts: set[int] = set()

    def token_dims(self, x: Tensor) -> list[int]:
        """There are two if the tokens can't be told from the heads."""
        if x.dim() == 4:
            return [d for d in (1, 2) if x.shape[d] not in self.head_counts] or [1, 2]
        if x.dim() == 2:
            return [0] if self.rows_are_tokens and x.is_floating_point() else []
        return [1] if x.dim() > 2 else []
