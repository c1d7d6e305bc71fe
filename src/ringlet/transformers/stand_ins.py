"""What a model has in place of attention and its masks during Note [The trial of a stack]."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.masking_utils import AttentionMaskInterface
from transformers.modeling_utils import AttentionInterface

from .attention import refuse_what_would_be_dropped
from .stack import stack_of
from .trial import Differs

KEYWORD = "ringlet_trial"  # It is passed to a forward, to see how far down keywords get.
READS_ITS_MASK = "its layers compute with their mask, outside transformers' attention interface"


class StandInMask:
    """With none of a tensor's methods, it can only be passed on."""

    ndim = 4

    def __init__(self, **request: Any) -> None:
        self.sees, self.padding = request["mask_function"], request["attention_mask"]

    def __getitem__(self, index: Any) -> "StandInMask":
        if not all(x in (slice(None), slice(0, None)) for x in index):
            raise Differs(READS_ITS_MASK)
        return self


class LayerCall(NamedTuple):
    qkv: list[Tensor]  # [batch, tokens, heads, size]
    mask: Any
    window: int | None
    has_keywords: bool


_calls: contextvars.ContextVar[list[LayerCall]] = contextvars.ContextVar("calls")


def _attend(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """Each token's result depends on its own q, k and v alone."""
    if not q.shape[2] == k.shape[2] == v.shape[2]:
        raise Differs(f"its {type(module).__name__} has other keys than its tokens'")
    refuse_what_would_be_dropped(module, options, sharded=True)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    window = options.get("sliding_window")
    _calls.get([]).append(LayerCall([q, k, v], attention_mask, window, KEYWORD in options))
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    return (v * (1 + (q[..., :1] + k[..., :1]).tanh() / 2)).contiguous(), None


AttentionInterface.register(KEYWORD, _attend)
AttentionMaskInterface.register(KEYWORD, StandInMask)


def run_stack(stack: nn.Module, ids: Tensor, **given: Any) -> tuple[Any, list[LayerCall]]:
    before = _calls.set([])
    try:
        return stack(input_ids=ids, **{"use_cache": False, KEYWORD: True} | given), _calls.get()
    finally:
        _calls.reset(before)


@contextlib.contextmanager
def with_stand_ins(model: Any) -> Iterator[None]:
    """Afterwards, the model and the generators are as they were."""
    stack = stack_of(model)
    modes = {module: module.training for module in model.modules()}
    buffers = [(x, x.clone()) for x in stack.buffers()]
    # A gate that starts at zero would hide what lies behind it until it had been trained.
    zeros = [x for x in stack.parameters() if type(x) is nn.Parameter and x.is_floating_point()]
    zeros = [x for x in zeros if not x.is_meta and not x.any()]
    name, devices = stack.config._attn_implementation, _accelerators_of(model)
    try:
        with torch.random.fork_rng(devices, device_type=devices[0].type if devices else "cuda"):
            model.eval()
            stack.config._attn_implementation_internal = KEYWORD
            for x in zeros:
                x.data.normal_(std=0.02)
            yield
    finally:
        stack.config._attn_implementation_internal = name
        for x, before in [*buffers, *((x, 0) for x in zeros)]:
            x.data[...] = before
        for module, training in modes.items():
            module.training = training


def _accelerators_of(model: nn.Module) -> list[torch.device]:
    return list({x.device for x in model.parameters() if x.device.type not in ("cpu", "meta")})
