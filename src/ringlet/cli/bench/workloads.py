"""What is measured."""

import itertools
import random
import re
from typing import Any, NamedTuple

import torch

from ...masks.band import band
from ...masks.block_sparse import BlockSparseMask
from ...quantization import FP8

_BLOCK = 128


class Workload(NamedTuple):
    shape: tuple[int, ...]  # batch, heads, tokens, head size
    kv_heads: int | None = None  # if there are fewer than heads
    queries: int | None = None  # if they aren't as many as the tokens
    causal: bool = False
    window: int | None = None  # the keys that a query sees before its own
    key_gap: bool = False  # a key mask hides a run in the middle
    kept: float | None = None  # a block mask keeps this share of each row of blocks, at random
    mask: str | None = None  # a random "bool" mask, "key bias", or "bias" for each head
    sequences: int | None = None  # of uneven lengths, packed into a batch of 1
    dropout_p: float = 0.0
    backward: bool = False
    graph: bool = False  # replayed from a CUDA graph
    fp8: bool = False  # the input lies on e4m3's grid, so that 8-bit implementations lose nothing
    quantize: bool = False  # approximate implementations join
    sparsity: float = 0.0  # Ringlet is timed with it too. Its rate counts all blocks.
    file: str | None = None  # that holds q, k and v, in place of noise
    eager: bool = False  # wall time of a loop, host included; a backward comes with its forward
    grows: bool = False  # each call has one more key than the last, as in decoding
    value_size: int | None = None  # if it isn't the head size

    def __str__(self) -> str:
        chosen = list(self._asdict().items())[1:]
        options = [name if value is True else f"{name} {value}" for name, value in chosen if value]
        return ", ".join(["x".join(map(str, self.shape)), *options])

    def tensors(self, device: torch.device, dtype: torch.dtype) -> list[torch.Tensor]:
        """q, k, v and the output's gradient, as [batch, tokens, heads, size]."""
        batch, heads, tokens, size = self.shape
        like_q = batch, self.queries or tokens, heads
        like_k, value_size = (batch, tokens, self.kv_heads or heads), self.value_size or size
        shapes = (*like_q, size), (*like_k, size), (*like_k, value_size), (*like_q, value_size)
        generator = torch.Generator(device).manual_seed(0)
        *qkv, dout = (
            torch.randn(shape, device=device, dtype=dtype, generator=generator) for shape in shapes
        )
        if self.file:
            saved = torch.load(self.file, device)
            qkv = [saved[name].to(dtype) for name in "qkv"]
        if self.fp8:
            qkv = [(x.float() * _by_head(descale, x)).to(dtype) for x, descale in to_fp8(qkv)]
        return [*qkv, dout]

    @property
    def cuts(self) -> list[int]:
        """Where sequences begin and end."""
        tokens = self.shape[2]
        return [
            0,
            *sorted(random.Random(0).sample(range(1, tokens), (self.sequences or 1) - 1)),
            tokens,
        ]

    def options(self, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
        """The arguments of `ringlet.attention` that differ from their defaults."""
        batch, _, tokens, _ = self.shape
        options: dict[str, Any] = {"causal": True} if self.causal else {}
        if self.window is not None:
            options["window"] = (self.window, 0)
        if self.dropout_p:
            options["dropout_p"] = self.dropout_p
        if self.key_gap:
            options["key_mask"] = torch.ones(batch, tokens, dtype=torch.bool, device=device)
            options["key_mask"][:, tokens // 32 : tokens // 32 + tokens // 16] = False
        if self.kept or self.mask:
            options["mask"] = self._mask(device, dtype)
        if self.sequences:
            cuts = torch.tensor(self.cuts, dtype=torch.int32, device=device)
            options |= {
                "layout": "thd",
                "cu_seqlens_q": cuts,
                "max_seqlen_q": int(cuts.diff().max()),
            }
        return options

    def _mask(self, device: torch.device, dtype: torch.dtype) -> Any:
        _, heads, tokens, _ = self.shape
        blocks, generator = tokens // _BLOCK, torch.Generator(device).manual_seed(1)
        shapes = {"bool": (1, tokens, tokens), "key bias": (1, 1, tokens)}
        shapes |= {"bias": (heads, tokens, tokens), "": (heads, blocks, blocks)}
        noise = torch.randn(1, *shapes[self.mask or ""], device=device, generator=generator)
        if self.kept:
            return BlockSparseMask(noise.argsort(3) < round(self.kept * blocks), _BLOCK)
        return noise > 0 if self.mask == "bool" else noise.to(dtype)

    @property
    def operations(self) -> float:
        """Floating-point operations on visible pairs, of two GEMMs forward and five backward."""
        batch, heads, tokens, size = self.shape
        right = 0 if self.causal or self.window is not None else None
        pairs = -self.key_gap * tokens * (tokens // 16)
        for start, stop in itertools.pairwise(self.cuts):
            keys = stop - start
            queries = self.queries or keys
            block = band(queries, keys, keys - queries, self.window, right)
            pairs += block.area if block else 0
        if self.kept:
            pairs = pairs // (tokens // _BLOCK) * round(self.kept * (tokens // _BLOCK))
        forward = size + (self.value_size or size)
        both = 2 * forward + size + self.eager * forward
        return 2 * batch * heads * pairs * (both if self.backward else forward)


def _by_head(descale: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return descale.repeat_interleave(x.shape[2] // descale.shape[1], 1)[:, None, :, None]


def to_fp8(qkv: list[torch.Tensor]) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Each in e4m3, with a descale for each batch entry and K/V head: a power of 2."""
    quantized, kv_heads = [], qkv[1].shape[2]
    for x in qkv:
        largest = x.unflatten(2, (kv_heads, -1)).abs().amax((1, 3, 4)).float().clamp(min=1e-30)
        descale = (largest / torch.finfo(FP8).max).log2().ceil().exp2()
        quantized.append(((x / _by_head(descale, x)).to(FP8), descale))
    return quantized


_TRAINING, _IMAGE, _VIDEO = (2, 16, 8192, 128), (1, 24, 4608, 128), (1, 12, 32768, 128)
PRESETS = {
    "flux-1024": Workload(_IMAGE),
    "flux-2048": Workload((1, 24, 16896, 128)),
    "wan-480p": Workload((1, 12, 32640, 128)),
    "cogvideox": Workload((1, 30, 17664, 64)),
    "flux-ulysses-8": Workload((1, 3, 4608, 128), graph=True),
    "full": Workload(_TRAINING),
    "full-backward": Workload(_TRAINING, backward=True),
    "causal": Workload(_TRAINING, causal=True),
    "causal-backward": Workload(_TRAINING, causal=True, backward=True),
    "dropout": Workload(_TRAINING, causal=True, dropout_p=0.1),
    "dropout-backward": Workload(_TRAINING, causal=True, dropout_p=0.1, backward=True),
    "deepseek": Workload((1, 16, 8192, 192), causal=True, value_size=128),
    "deepseek-backward": Workload((1, 16, 8192, 192), causal=True, backward=True, value_size=128),
    "window": Workload((1, 32, 16384, 128), causal=True, window=4096),
    "key-mask": Workload((2, 24, 4608, 128), key_gap=True),
    "packed": Workload((1, 32, 32768, 128), causal=True, sequences=12),
    "sparse-10": Workload(_VIDEO, kept=0.1),
    "sparse-25": Workload(_VIDEO, kept=0.25),
    "sparse-10-backward": Workload(_VIDEO, kept=0.1, backward=True),
    "router": Workload(_VIDEO, sparsity=0.8),
    "bool-mask": Workload(_IMAGE, mask="bool"),
    "key-bias": Workload(_IMAGE, mask="key bias"),
    "bias": Workload(_IMAGE, mask="bias"),
}
_EAGER_TRAINING: dict[str, Any] = {"causal": True, "backward": True, "eager": True}
EAGER = {  # Here the host's time can exceed the kernel's.
    "train-512": Workload((8, 12, 512, 64), **_EAGER_TRAINING),
    "train-2048": Workload((2, 32, 2048, 128), **_EAGER_TRAINING),
    "train-4608": Workload((1, 24, 4608, 128), **_EAGER_TRAINING),
    "decode": Workload((4, 32, 4000, 128), kv_heads=8, queries=1, eager=True, grows=True),
    "decode-32k": Workload((4, 32, 32768, 128), kv_heads=8, queries=1, eager=True, grows=True),
    "short-forward": Workload((2, 8, 256, 64), eager=True),
}

# What `auto` has to get right: short and long, each head size, GQA, and short queries.
_SWEEP_FULL = """
    64x12x128x64 32x12x512x64 8x16x1024x64 2x30x4096x64 1x4x32768x64 4x16x1024x72 2x16x4096x96
    32x16x256x128 8x16x1024x128 1x24x4608x128 1x2x2048x128 1x1x131072x128 4x8x2048x160
    16x8x256x256 2x8x4096x256 2x24x4096:77x64 1x12x16384:512x128 2x8x64:16384x128
    1x32x1:4096x128 16x32:8x1:2048x128 1x32:8x1:131072x128 32x16x1:512x64 4x8:1x1:8192x256
"""
_SWEEP_CAUSAL = """
    64x16x128x128 16x12x1024x64 2x32:8x8192x64 8x32:8x512x128 2x32:8x2048x128 1x28:4x16384x128
    1x2:1x131072x128 2x32x2048x96 2x16x4096x192 4x8:1x1024x256 1x8:4x16384x256
"""


def parse(name: str) -> dict[str, Workload]:
    """The workloads that a name on the command line stands for, by name."""
    if name in PRESETS or name in EAGER:
        return {name: (PRESETS | EAGER)[name]}
    if name == "eager":
        return EAGER
    if name.endswith(".pt"):
        return {name: _describe_file(name)}
    if name != "sweep":
        return {name: _parse_shape(name)}
    workloads = [
        _parse_shape(shape)._replace(causal=shapes is _SWEEP_CAUSAL, backward=backward, graph=True)
        for backward in (False, True)
        for shapes in (_SWEEP_FULL, _SWEEP_CAUSAL)
        for shape in shapes.split()
    ]
    return {str(workload): workload for workload in workloads}


def _describe_file(name: str) -> Workload:
    saved = torch.load(name, "meta")
    found = [saved.get(key) for key in "qkv"] if isinstance(saved, dict) else [None]
    if not all(isinstance(x, torch.Tensor) and x.dim() == 4 for x in found) or (
        saved["k"].shape != saved["v"].shape
    ):
        raise ValueError(
            f"{name} doesn't hold q, k and v. Write it with torch.save({{'q': q, 'k': k, 'v': v, "
            "'causal': False}, file), as [batch, tokens, heads, size], with k and v of one shape."
        )
    (batch, queries, heads, size), (_, tokens, kv_heads, _) = saved["q"].shape, saved["k"].shape
    return Workload(
        (batch, heads, tokens, size),
        kv_heads if kv_heads != heads else None,
        queries if queries != tokens else None,
        bool(saved.get("causal")),
        file=name,
    )


def _parse_shape(name: str) -> Workload:
    number = r"([1-9]\d*)"
    if match := re.fullmatch(
        f"{number}x{number}(?::{number})?x(?:{number}:)?{number}x{number}(?::{number})?", name
    ):
        batch, heads, kv_heads, queries, tokens, size, value_size = (
            int(n or 0) for n in match.groups()
        )
        if heads % (kv_heads or 1) == 0:
            shape = batch, heads, tokens, size
            return Workload(shape, kv_heads or None, queries or None, value_size=value_size or None)
    raise ValueError(
        f"The shape {name!r} is unknown. Give batch x heads x tokens x head size, such as "
        "1x24x4608x128, or 1x32:8x1:4096x128 for 32 heads that share 8, and 1 query of 4096 keys. "
        f"Or name one of {', '.join([*PRESETS, *EAGER])}, eager, sweep."
    )
