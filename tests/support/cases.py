"""A seeded call of attention, to be run by Ringlet on any number of ranks, and by the oracle."""

from dataclasses import dataclass, field

import pytest
import torch

import ringlet
from tests.support import oracle
from tests.support.flex import FlexMask

GPU = pytest.mark.gpu
ON_HOPPER = {"backend": "hopper", "device": "cuda", "dtype": torch.bfloat16}
_AXES = {"bshd": (0, 1, 2, 3), "bhsd": (0, 2, 1, 3), "sbhd": (1, 0, 2, 3)}


def on(backend, dtype=None):
    """A pytest parameter: a backend, with a device and dtype that it takes on this machine."""
    portable = backend == "triton" and not torch.cuda.is_available()
    if backend in ("reference", "cpu") or portable:
        place = {"backend": backend, "device": "cpu", "dtype": dtype or torch.float32}
        return pytest.param(place, id=backend)
    place = {"backend": backend, "device": "cuda", "dtype": dtype or torch.bfloat16}
    return pytest.param(place, id=backend, marks=GPU)


OURS = [on("reference"), on("triton")]
ALL_BACKENDS = [*OURS, *map(on, ["hopper", "cpu", "cudnn", "torch_flash", "torch_efficient"])]


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def offsets(*values):
    return torch.tensor(values, dtype=torch.int32)


@dataclass
class Case:
    queries: int = 48
    keys: int | None = None
    batch: int = 1
    heads: int = 2
    kv_heads: int | None = None
    size: int = 64
    value_size: int | None = None
    options: dict = field(default_factory=dict)  # those that the oracle takes too
    backend: str = "auto"
    device: str = "cpu"
    dtype: torch.dtype = torch.float32
    layout: str = "bshd"
    order: str = "contiguous"
    backward: bool = True
    through_lse: bool = False  # the loss reads the LSE too
    deterministic: bool = False

    def __post_init__(self):
        self.keys = self.queries if self.keys is None else self.keys
        self.kv_heads = self.kv_heads or self.heads
        self.value_size = self.value_size or self.size

    def tensors(self, dtype):
        """The arguments, and the gradients of the output and the LSE."""
        b, d, dv = self.batch, self.size, self.value_size
        given = {
            "q": noise(b, self.queries, self.heads, d, seed=1),
            "k": noise(b, self.keys, self.kv_heads, d, seed=2),
            "v": noise(b, self.keys, self.kv_heads, dv, seed=3),
            **self.options,
            "dout": noise(b, self.queries, self.heads, dv, seed=4),
            "dlse": noise(b, self.heads, self.queries, seed=5),
        }
        for name, x in given.items():
            if torch.is_tensor(x) and x.is_floating_point():
                x = x.to(self.dtype).to(self.device, dtype, copy=True)
                given[name] = x.requires_grad_(self.backward and name not in ("dout", "dlse"))
            elif torch.is_tensor(x):
                given[name] = x.to(self.device)
            elif isinstance(x, ringlet.BlockSparseMask):
                given[name] = ringlet.BlockSparseMask(x.keep.to(self.device), x.block_size)
        return given, given.pop("dout"), given.pop("dlse")

    def arguments(self):
        """The same, as Ringlet gets them."""
        return self.tensors(self.dtype)

    def _gradients(self, given, out, lse, dout, dlse):
        if not self.backward:
            return {}
        leaves = {name: x for name, x in given.items() if getattr(x, "requires_grad", False)}
        roots = [(out, dout), (lse, dlse.to(lse.dtype))][: 1 + self.through_lse]
        found = torch.autograd.grad(
            [x for x, _ in roots], [*leaves.values()], [d for _, d in roots], materialize_grads=True
        )
        return {f"d{name}": x for name, x in zip(leaves, found, strict=True)}

    def expected(self, dtype=torch.float64):
        given, dout, dlse = self.tensors(dtype)
        out, lse = oracle.attention(**given)
        results = {"out": out, "lse": lse, **self._gradients(given, out, lse, dout, dlse)}
        return {name: x.detach() for name, x in results.items()}

    def run(self, config=None):
        """This rank's view: the whole output and LSE, and its own share of each gradient."""
        given, dout, dlse = self.arguments()
        sides = [
            ringlet.Sharding(config or ringlet.ContextParallelConfig(), length, self.order)
            for length in (self.queries, self.keys)
        ]
        options = dict(given)
        if isinstance(options.get("mask"), FlexMask):
            options["mask"] = options["mask"].on(self.device)
        q, k, v = (sides[name != "q"].split(options.pop(name), 1) for name in "qkv")
        packed = "cu_seqlens_q" in options
        q, k, v = (
            x[0] if packed else x.permute(_AXES[self.layout]).contiguous() for x in (q, k, v)
        )
        out, lse = ringlet.attention(
            q,
            k,
            v,
            layout="thd" if packed else self.layout,
            return_lse=True,
            deterministic=self.deterministic,
            backend=self.backend,
            sharding=config and tuple(sides),
            **options,
        )
        assert (out.dtype, lse.dtype) == (self.dtype, torch.float32)
        out, lse = (out[None], lse[None]) if packed else (out.permute(_AXES[self.layout]), lse)
        shards = sides[0].split(dout, 1), sides[0].split(dlse, 2)
        results = self._gradients(given, out, lse, *shards)
        results |= {
            "out": sides[0].gather(out.detach(), 1),
            "lse": sides[0].gather(lse.detach(), 2),
        }
        return {name: x.cpu() for name, x in results.items()}

    def check(self, views=None):
        """Hold the ranks' results, or else one device's, to the accuracy rule."""
        actual, exact = combine(views or [self.run()]), self.expected()
        plain = self.expected(self.dtype)
        assert actual.keys() == exact.keys()
        lse, exact_lse = actual.pop("lse"), exact["lse"].cpu()
        torch.testing.assert_close(lse, exact_lse, rtol=1e-5, atol=1e-5, check_dtype=False)
        for name, x in actual.items():
            if self.dtype == torch.float64:  # The gradient of the LSE arrives in fp32.
                close = 1e-6 if self.through_lse else 1e-11
                torch.testing.assert_close(x, exact[name].cpu(), rtol=close, atol=close)
            else:
                oracle.assert_accurate(x, exact[name], plain[name], name)
        return actual | {"lse": lse}


def combine(views):
    for view in views[1:]:
        assert view["out"].equal(views[0]["out"])
    shares = {name: sum(view[name].double() for view in views) for name in views[0]}
    return shares | {name: views[0][name].double() for name in ("out", "lse")}


def probe(queries, keys, *, device="cpu", dtype=torch.float32, config=None, heads=2, **options):
    """The attention weights, [heads, queries, keys], read off with q = 0 and v = identity."""
    size = max(64, keys)
    q = torch.zeros(1, queries, heads, size, device=device, dtype=dtype)
    k = noise(1, keys, heads, size).to(q)
    v = torch.eye(keys, size)[None, :, None].repeat(1, 1, heads, 1).to(q)
    options = {name: x.to(device) if torch.is_tensor(x) else x for name, x in options.items()}
    if config is None:
        out = ringlet.attention(q, k, v, **options)
    else:
        sharding = ringlet.Sharding(config, queries)
        shards = [sharding.split(x, 1) for x in (q, k, v)]
        out = sharding.gather(ringlet.attention(*shards, sharding=sharding, **options), 1)
    return out[0, :, :, :keys].transpose(0, 1).float().cpu()


def each_option(tokens=70, heads=4):
    """By name, the arguments of a `Case` that use one option, and some that use many."""
    half, both = tokens // 2, {"queries": tokens, "heads": heads, "batch": 2}
    key_mask = noise(2, tokens) > -0.5
    key_mask[1, half:] = False
    cuts, blocks = offsets(0, 3, 3, half, tokens - 2), -(-tokens // 64)
    dropout = {"dropout_p": 0.3, "seed": torch.tensor([-(2**61) - 12345])}
    options = {
        "full": {},
        "scale": {"scale": -0.3},
        "causal": {"causal": True},
        "window": {"window": (half - 4, 5)},
        "key_mask": {"key_mask": key_mask},
        "bool_mask": {"mask": noise(1, heads, tokens, tokens) > 0},
        "block_mask": {"mask": ringlet.BlockSparseMask(noise(2, heads, blocks, blocks) > 0, 64)},
        "mask_mod": {"mask": FlexMask.random((2, 1), (1, heads), tokens, tokens)},
        "added_mask": {"mask": noise(2, 1, tokens, tokens)},
        "softcap": {"softcap": 1.5},
        "sinks": {"sinks": noise(heads), "causal": True},
        "dropout": dropout,
    }
    cases = {name: both | {"options": chosen} for name, chosen in options.items()}
    packed = both | {"batch": 1}
    everything = {"window": (half, 9), "softcap": 4.0, "sinks": noise(heads), **dropout}
    everything |= {"mask": noise(heads, 1, tokens), "key_mask": key_mask}
    other_cuts = {"cu_seqlens_k": offsets(0, 9, 11, half - 5, tokens)}
    return cases | {
        "packed": packed | {"options": {"cu_seqlens_q": cuts, "causal": True}},
        "packed_cross": packed
        | {"options": {"cu_seqlens_q": cuts, **other_cuts, "window": (7, 2)}},
        "more_keys": both | {"queries": half - 2, "keys": tokens, "options": {"causal": True}},
        "more_queries": both | {"keys": half - 2, "options": {"causal": True}},
        "gqa": both | {"kv_heads": 2},
        "value_size": both | {"value_size": 40},
        "lse": both | {"through_lse": True},
        "everything": both | {"options": everything, "kv_heads": 1, "through_lse": True},
    }
