"""The router written out block by block, from docs/sparsity.md. It shares no code with Ringlet."""

import itertools
import math
from dataclasses import dataclass, field

import torch

import ringlet
from tests.support import oracle
from tests.support.cases import noise

BLOCK = 128


def score_of(queries, keys):
    spread = math.sqrt(queries.square().mean(0) @ keys.var(0, correction=0))
    return float(queries.mean(0) @ keys.mean(0)) + 3 * spread + math.log(len(keys))


def summarized_blocks(q, k, visible, budget, scale, exact_tokens, has_sink):
    """For one head, as a set of (row, column). `visible` leaves out the key mask, as NaN keys."""
    exact = {token // BLOCK for token in range(*exact_tokens)}
    shown = [x[~x.isnan().any(1)] for x in k.split(BLOCK)]
    found = set()
    for row, (queries, strip) in enumerate(zip(q.split(BLOCK), visible.split(BLOCK), strict=True)):
        tiles = strip.split(BLOCK, 1)
        seen = [n for n, tile in enumerate(tiles) if tile.any() and len(shown[n])]
        whole = [n for n in seen[has_sink:] if tiles[n].all()]
        scores = {
            n: score_of(queries * scale, shown[n])
            for n in whole
            if n not in exact and row not in exact
        }
        free = max(budget(row) - (len(seen) - len(whole)), 1)
        found |= {(row, n) for n in sorted(scores, key=scores.get, reverse=True)[free:]}
    return found


def attention(q, k, v, budget, exact_tokens=(0, 0), key_mask=None, sinks=None, **options):
    """The output, the LSE and the share of the visible blocks that were summarized.

    A row of blocks attends to keys and values in which its summarized blocks hold their means.
    """
    geometry = {name: x for name, x in options.items() if name not in ("softcap", "scale")}
    visible = oracle.visibility(q.shape[1], k.shape[1], **geometry)
    left, right = options.get("window", (None, None))
    has_sink = left is None and (options.get("causal", False) or right is not None)
    scale = options.get("scale", q.shape[3] ** -0.5)
    shown = torch.ones(k.shape[:2], dtype=torch.bool) if key_mask is None else key_mask
    out = q.new_zeros(*q.shape[:3], v.shape[3])
    lse, count = out[..., 0].transpose(1, 2).clone(), 0
    for b, h in itertools.product(range(len(q)), range(q.shape[2])):
        own = [x[b, :, h * x.shape[2] // q.shape[2]] for x in (q, k, v)]
        hidden = [x.masked_fill(~shown[b, :, None], torch.nan) for x in own[1:]]
        chosen = summarized_blocks(
            own[0], hidden[0], visible, budget, scale, exact_tokens, has_sink
        )
        count += len(chosen)
        for row in range(math.ceil(q.shape[1] / BLOCK)):
            rows = slice(row * BLOCK, (row + 1) * BLOCK)
            keys, values = (
                torch.cat(
                    [
                        (x.nanmean(0).expand_as(x) if (row, n) in chosen else x).nan_to_num()
                        for n, x in enumerate(whole.split(BLOCK))
                    ]
                )[None, :, None]
                for whole in hidden
            )
            results = oracle.attention(
                *(own[0][None, rows, None], keys, values),
                **{"scale": scale, "softcap": options.get("softcap")},
                mask=visible[rows] & shown[b],
                sinks=None if sinks is None else sinks[h : h + 1],
            )
            out[b, rows, h], lse[b, h, rows] = results[0][0, :, 0], results[1][0, 0]
    blocks = sum(tile.any() for strip in visible.split(BLOCK) for tile in strip.split(BLOCK, 1))
    return out, lse, count / (len(q) * q.shape[2] * blocks)


@dataclass
class SparseCase:
    queries: int = 700
    keys: int | None = None
    batch: int = 1
    heads: int = 2
    kv_heads: int | None = None
    size: int = 16
    value_size: int | None = None
    sparsity: float = 0.7
    options: dict = field(default_factory=dict)
    backend: str = "reference"
    device: str = "cpu"
    dtype: torch.dtype = torch.float32
    order: str = "contiguous"
    keys_repeat: bool = False  # within each block, so that a summary loses nothing

    def tensors(self):
        """Blocks differ in their means and spreads, as those of real activations do."""
        keys, kv_heads = self.keys or self.queries, self.kv_heads or self.heads
        shapes = [(self.queries, self.heads, self.size), (keys, kv_heads, self.size)]
        shapes.append((keys, kv_heads, self.value_size or self.size))
        tensors = []
        for seed, (tokens, *rest) in enumerate(shapes):
            means = noise(self.batch, tokens // BLOCK + 1, *rest, seed=seed + 3)
            x = means.repeat_interleave(BLOCK, 1)[:, :tokens] * 0.7
            if not (self.keys_repeat and seed == 1):
                x = x + noise(self.batch, tokens, *rest, seed=seed) * (1 + x[..., :1].tanh() / 2)
            tensors.append(x.to(self.dtype))
        return tensors

    def run(self, config=None, tensors=None, **more):
        """The whole output and LSE."""
        q, k, v = (x.to(self.device) for x in tensors or self.tensors())
        options = {"sparsity": self.sparsity, "backend": self.backend, **self.options, **more}
        options = {n: x.to(self.device) if torch.is_tensor(x) else x for n, x in options.items()}
        mesh = config or ringlet.ContextParallelConfig()
        sides = tuple(ringlet.Sharding(mesh, x.shape[1], self.order) for x in (q, k))
        shards = sides[0].split(q, 1), sides[1].split(k, 1), sides[1].split(v, 1)
        if is_packed := "cu_seqlens_q" in options:
            shards, options["layout"] = [x[0] for x in shards], "thd"
        out, lse = ringlet.attention(*shards, return_lse=True, sharding=config and sides, **options)
        out, lse = (out[None], lse[None]) if is_packed else (out, lse)
        return sides[0].gather(out, 1).cpu(), sides[0].gather(lse, 2).cpu()

    def check(self, results, expected):
        """Up to the rounding of its dtype. One block chosen otherwise is off by far more."""
        step = torch.finfo(self.dtype).eps
        allowed = 2 * step if self.dtype.itemsize == 2 else max(8 * step, 1e-11)
        assert oracle.relative_error(results[0], expected[0]) <= allowed
        close = max(4 * step, 1e-5)
        torch.testing.assert_close(
            results[1], expected[1], rtol=close, atol=close, check_dtype=False
        )
