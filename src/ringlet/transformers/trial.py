"""Trying whether a layer's own eager function computes the attention that Ringlet does."""

import functools
import inspect
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from .bytecode import Code, read

# What `attend` honours, or refuses when it is given.
_KEYWORDS = {"scaling", "dropout", "softcap", "s_aux", "sinks", "position_bias", "is_causal"}
_KEYWORDS |= {"head_mask", "output_attentions"}
# A function that reads any other attribute of its layer fails the trial: Ringlet wouldn't read it.
_ATTRIBUTES = ("num_key_value_groups", "head_dim", "scaling", "is_causal")
_TOKENS = 5


class Differs(Exception):
    """Says how, as the end of a sentence about the layer."""


def eager_functions(caller: Code) -> list[Any]:
    """What a method that calls the attention interface falls back on."""
    found = []
    for function in caller.callees:
        parameters = list(inspect.signature(function).parameters)
        is_attention = "eager" in function.__name__ or read(function).attends
        if len(parameters) >= 5 and (is_attention or parameters[0] == "module"):
            found.append(function)
    return found


def is_causal_unmasked(layer: nn.Module, caller: Code, eager: Any) -> bool:
    """Whether `eager` is causal when it gets no mask. Raises `Differs` if it isn't attention."""
    for parameter in list(inspect.signature(eager).parameters.values())[5:]:
        if parameter.name not in _KEYWORDS and read(eager).reads(parameter.name):
            raise Differs(f"passes {parameter.name} to {eager.__name__}, and Ringlet would drop it")
    values = {name: getattr(layer, name, None) for name in _ATTRIBUTES}
    known = {name: x for name, x in values.items() if isinstance(x, int | float)}
    try:
        # `from_pretrained` builds a model with the meta device as the default.
        with torch.device("cpu"), torch.autocast("cpu", enabled=False):
            is_causal = _try(caller, eager, **known)
    except Exception as error:
        raise Differs(f"has an {eager.__name__} that Ringlet can't try: {error!r}") from error
    if is_causal is None:
        raise Differs(f"has an {eager.__name__} that computes something other than Ringlet does")
    return is_causal


@functools.lru_cache(256)
def _try(caller: Code, eager: Any, **known: Any) -> bool | None:
    groups, size = int(known.get("num_key_value_groups", 1)), int(known.get("head_dim", 8))
    generator, heads = torch.Generator().manual_seed(0), 2 * groups

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32)

    q, k, v = (random(1, count, _TOKENS, size) for count in (heads, 2, 2))
    options: dict[str, Any] = {
        "scaling": known.get("scaling") or size**-0.5,
        "dropout": 0.0,
        "softcap": 2.0,
        "position_bias": random(1, heads, _TOKENS, _TOKENS),
        "s_aux": random(heads),
        "sinks": random(1, heads, _TOKENS, 1),
    }
    options = {name: value for name, value in options.items() if name in caller.constants}
    q *= 3 / (options.get("scaling", size**-0.5) * size**0.5)  # Scores that a cap would change
    stand_in = SimpleNamespace(**known, training=False, sinks=options.get("s_aux"))

    def agrees(given: Tensor | None, meant: Tensor | float) -> bool:
        theirs = eager(stand_in, q, k, v, given, **options)[0]
        ours = _attention(
            q, k.repeat_interleave(groups, 1), v.repeat_interleave(groups, 1), meant, **options
        )
        return bool((theirs - ours).norm() < 1e-4 * ours.norm())

    ahead = torch.full((_TOKENS, _TOKENS), -torch.inf, dtype=torch.float32).triu(1)
    mask = random(1, 1, _TOKENS, _TOKENS)  # It may ignore this, if its layer has none to pass.
    if not agrees(mask, mask) and (caller.has_attention_mask or not agrees(mask, 0.0)):
        return None
    try:
        return False if agrees(None, 0.0) else agrees(None, ahead) or None
    except TypeError:  # It always gets a mask.
        return False


def _attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | float, **options: Any) -> Tensor:
    scores = q @ k.mT * options.get("scaling", q.shape[-1] ** -0.5)
    if cap := options.get("softcap"):
        scores = cap * (scores / cap).tanh()
    scores = scores + options.get("position_bias", 0) + mask
    total = scores.logsumexp(-1, keepdim=True)
    if "s_aux" in options:
        total = total.logaddexp(options["s_aux"][:, None, None])
    if "sinks" in options:
        total = total.logaddexp(options["sinks"])
    return ((scores - total).exp() @ v).transpose(1, 2)
