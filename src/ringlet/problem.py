"""A call's arguments, and the validated description of it that backends judge."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .errors import UnsupportedError
from .masks import Block, band

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
FP8 = torch.float8_e4m3fn
_AUTO = ("auto", "native")


class Inputs(NamedTuple):
    """A call's tensors. q, k and v are [batch, tokens, heads, size]; `mask` has four dimensions."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    sinks: Tensor | None
    key_mask: Tensor | None
    cu_seqlens_q: Tensor | None
    cu_seqlens_k: Tensor | None
    q_descale: Tensor | None
    k_descale: Tensor | None
    v_descale: Tensor | None
    seed: Tensor | None


class Options(NamedTuple):
    """The rest of a call, in types that a custom op can take."""

    scale: float | None  # positive
    causal: bool
    top_left: bool  # how `causal` is aligned
    window_left: int | None
    window_right: int | None
    softcap: float | None
    dropout_p: float
    quantize: str  # "", "if it gains" or "always"
    deterministic: bool
    shared_cu_seqlens: bool  # queries and keys are packed alike
    memory_order: str  # of the output
    return_lse: bool
    requires_grad: bool
    mask_requires_grad: bool
    backend: str
    team: str  # empty on one device
    ring_degree: int
    rotate_method: str
    query_lengths: tuple[int, ...]
    query_order: str
    key_lengths: tuple[int, ...]
    key_order: str

    @property
    def reach(self) -> tuple[int | None, int | None]:
        """How many keys a query sees before and after its own."""
        return self.window_left, 0 if self.causal else self.window_right


# The shape, dtype and device of each of the `Inputs`, or None.
Specs = tuple[Any, ...]


def specs_of(inputs: Inputs) -> Specs:
    return tuple([x if x is None else (x.shape, x.dtype, x.device) for x in inputs])


@dataclass(frozen=True, kw_only=True)
class Problem:
    """A whole call, before any sharding. `features` names what it needs beyond plain attention."""

    device: torch.device
    dtype: torch.dtype  # for FP8 input, what it would be widened to
    batch: int
    queries: int
    keys: int
    heads: int
    kv_heads: int
    head_size: int
    value_size: int
    features: frozenset[str]
    fp8: bool = False  # the input
    additive_mask: bool = False
    packed_band: str | None = None  # "causal" or "window", if packed sequences have one
    packed_alike: bool = False  # queries and keys share their offsets
    needs_lse: bool = True  # to return, or to merge by
    ring_degree: int = 1
    rotate_method: str = "ring"


def describe(specs: Specs, options: Options) -> tuple[Problem, Block | None]:
    """Validate a call. Return its description, and a block that holds all that it can see."""
    given = {name: spec for name, spec in zip(Inputs._fields, specs, strict=True) if spec}
    _check_qkv(given)
    (batch, queries, heads, head_size), dtype, device = given["q"]
    _, keys, kv_heads, value_size = given["v"][0]
    if options.team:
        queries, keys = sum(options.query_lengths), sum(options.key_lengths)
    _check_extras(given, (batch, heads, queries, keys))
    _check_eight_bits(given, options)
    if dtype == FP8:
        dtype = torch.float32 if device.type == "cpu" else torch.bfloat16

    packed = "cu_seqlens_q" in given
    if not packed:
        visible = band(queries, keys, 0 if options.top_left else keys - queries, *options.reach)
    elif options.shared_cu_seqlens:
        visible = band(queries, keys, 0, *options.reach)
    else:
        visible = band(queries, keys, 0, None, None)  # Only the device knows the diagonals.
    if not (batch and heads):
        visible = None

    packed_band = None
    if packed and options.reach != (None, None):
        packed_band = "causal" if options.reach == (None, 0) else "window"
    needs = {
        "causal": (visible and visible.hides_later_keys and not visible.hides_earlier_keys)
        or packed_band == "causal",
        "window": (visible and visible.hides_earlier_keys) or packed_band == "window",
        "key_mask": "key_mask" in given,
        "mask": "mask" in given,
        "packed": packed,
        "softcap": options.softcap is not None,
        "dropout": options.dropout_p > 0,
        "backward": options.requires_grad,
        "mask_grad": options.mask_requires_grad,
        "deterministic": options.deterministic,
        # Across ranks any backend gains by 8-bit transfer, and `auto` may stay exact.
        "quantize": options.quantize and not options.team and options.backend not in _AUTO,
    }
    problem = Problem(
        device=device,
        dtype=dtype,
        batch=batch,
        queries=queries,
        keys=keys,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        value_size=value_size,
        features=frozenset(name for name, needed in needs.items() if needed),
        fp8=given["q"][1] == FP8,
        additive_mask="mask" in given and given["mask"][1] != torch.bool,
        packed_band=packed_band,
        packed_alike=packed and options.shared_cu_seqlens,
        needs_lse=options.return_lse
        or options.requires_grad
        or "sinks" in given
        or (options.ring_degree > 1 and options.rotate_method == "ring"),
        ring_degree=options.ring_degree,
        rotate_method=options.rotate_method,
    )
    return problem, visible


def _check_qkv(given: dict[str, Any]) -> None:
    (q, dtype, device), k, v = given["q"], given["k"][0], given["v"][0]
    for name, (_, other_dtype, other_device) in given.items():
        if other_device != device:
            raise ValueError(f"{name} is on {other_device} but q is on {device}. Move it there.")
        if name in ("k", "v") and other_dtype != dtype:
            raise TypeError(f"{name} is {other_dtype} but q is {dtype}. Cast them to one dtype.")
    if dtype not in (*_DTYPES, FP8):
        raise TypeError(
            f"q is {dtype}. Cast q, k and v to (b)float16, float32, float64 or float8_e4m3fn."
        )

    for what, (first, ours), (second, theirs) in [
        ("batch size", ("q", q[0]), ("k", k[0])),
        ("batch size", ("k", k[0]), ("v", v[0])),
        ("length", ("k", k[1]), ("v", v[1])),
        ("head count", ("k", k[2]), ("v", v[2])),
        ("head size", ("q", q[3]), ("k", k[3])),
    ]:
        if ours != theirs:
            raise ValueError(
                f"{first} has {what} {ours} but {second} has {what} {theirs}. "
                "They must be equal: check the tensors and `layout`."
            )
    if q[2] != k[2] and (k[2] == 0 or q[2] % k[2]):
        raise ValueError(
            f"q has {q[2]} heads, which isn't a multiple of the {k[2]} heads of k and v. "
            "Check the tensors and `layout`."
        )
    if not (q[3] and v[3]):
        raise ValueError(f"q and v have head sizes {q[3]} and {v[3]}. Both must be at least 1.")


def _check_extras(given: dict[str, Any], scores: tuple[int, int, int, int]) -> None:
    batch, heads, _, keys = scores

    def require(name: str, dtype_fits: bool, dtypes: str, shape_fits: bool, shapes: str) -> None:
        shape, dtype, _ = given[name]
        if not dtype_fits:
            raise TypeError(f"{name} is {dtype}. It must be {dtypes}.")
        if not shape_fits:
            raise ValueError(f"{name} has shape {list(shape)}. It must be {shapes}.")

    for name, (shape, dtype, _) in given.items():
        if name == "key_mask":
            fits = shape in ((batch, keys), (1, keys))
            wanted = f"[batch, keys] = {[batch, keys]}, over all keys even when they are sharded"
            require(name, dtype == torch.bool, "torch.bool, True where visible", fits, wanted)
        elif name == "mask":
            fits = len(shape) == 4 and all(n in (1, m) for n, m in zip(shape, scores, strict=True))
            wanted = f"broadcastable to the unsharded [batch, heads, queries, keys] = {[*scores]}"
            kinds = "torch.bool (True where visible) or a float to add"
            require(name, dtype in (torch.bool, *_DTYPES), kinds, fits, wanted)
        elif name == "sinks":
            require(name, dtype in _DTYPES, "a float", shape == (heads,), f"[heads] = [{heads}]")
        elif name.endswith("descale"):
            packed = given.get("cu_seqlens_q")
            full = packed[0].numel() - 1 if packed else batch, given["k"][0][2]
            wanted = (
                f"one element, or [{'sequences' if packed else 'batch'}, K/V heads] = {[*full]}"
            )
            require(name, dtype in _DTYPES, "a float", shape.numel() == 1 or shape == full, wanted)
        elif name == "seed":
            require(name, dtype == torch.int64, "torch.int64", shape.numel() == 1, "one element")
        elif name.startswith("cu_seqlens"):
            fits = len(shape) == 1 and shape[0] > 0 and shape == given["cu_seqlens_q"][0]
            wanted = "[sequences + 1], with as many sequences for keys as for queries"
            require(name, dtype in (torch.int32, torch.int64), "int32 or int64", fits, wanted)


def _check_eight_bits(given: dict[str, Any], options: Options) -> None:
    dtype = given["q"][1]
    descales = [name for name in given if name.endswith("descale")]
    if descales and dtype != FP8:
        raise TypeError(
            f"{descales[0]} is given, but q is {dtype}. Descales are for {FP8} input. Leave them "
            "out, and pass quantize=True for 8-bit attention on these tensors."
        )
    if dtype == FP8 and options.quantize:
        raise ValueError(f"quantize is set, but q is {FP8} already. Leave quantize out.")
    if dtype == FP8 and options.requires_grad:
        raise UnsupportedError(
            f"q is {FP8} and an argument requires a gradient, but FP8 input has no backward. Call "
            "it under torch.no_grad(), or pass 16-bit tensors with quantize=True."
        )


def output_dtype(q: Tensor) -> torch.dtype:
    return torch.bfloat16 if q.dtype == FP8 else q.dtype
