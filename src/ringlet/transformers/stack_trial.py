"""Trying whether a model that we don't know can run on a shard of its tokens.

Note [The trial of a stack]
The model runs on a few tokens, with a stand-in for attention that mixes none. If nothing else mixes
them either, and positions come only from `position_ids`, then:

- No output has a gradient for another token. That is exact in any dtype.
- Some tokens on their own give the same q, k and v in every layer as they did among all the others.

Each layer's mask is a function of positions, which is asked about ones far beyond those tokens.
"""

import contextlib
import contextvars
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from transformers.cache_utils import DynamicCache
from transformers.masking_utils import AttentionMaskInterface
from transformers.modeling_utils import AttentionInterface

from ..common.errors import UnsupportedError, one_line
from .arguments import name_of_cache
from .attention import refuse_what_would_be_dropped
from .numbering import Numbering, numberings_for
from .pooler import pooler_of
from .stack import Traits, cannot_shard, stack_of, takes_images
from .trial import Differs

_NAME = "ringlet_trial"
_TOKENS, _SHARD = 17, [2, 3, 4, 5, 11, 12, 13]  # Few models have either count as another size.
_FAR = 2**20 + 5
_READS_ITS_MASK = "its layers compute with their mask, outside transformers' attention interface"


class _Mask:
    """It stands in for a mask. With none of a tensor's methods, it can only be passed on."""

    ndim = 4

    def __init__(self, **request: Any) -> None:
        self.sees, self.padding = request["mask_function"], request["attention_mask"]

    def __getitem__(self, index: Any) -> "_Mask":
        if not all(x in (slice(None), slice(0, None)) for x in index):
            raise Differs(_READS_ITS_MASK)
        return self


class _Called(Exception):
    pass


class _Call(NamedTuple):
    qkv: list[Tensor]  # [batch, heads, tokens, size]
    mask: Any
    window: int | None
    has_keywords: bool


_calls: contextvars.ContextVar[list[_Call]] = contextvars.ContextVar("calls")


def _attend(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    if not q.shape[2] == k.shape[2] == v.shape[2]:
        raise Differs(f"its {type(module).__name__} has other keys than its tokens'")
    refuse_what_would_be_dropped(module, options, sharded=True)
    window, has_keywords = options.get("sliding_window"), _NAME in options
    _calls.get([]).append(_Call([q, k, v], attention_mask, window, has_keywords))
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    return (v * (1 + (q[..., :1] + k[..., :1]).tanh() / 2)).transpose(1, 2).contiguous(), None


AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(_NAME, _Mask)


def try_stack(model: Any) -> Traits:
    """It raises if the model can't be sharded, and leaves it as it was."""
    try:
        with _in_trial(model), torch.inference_mode(False), torch.no_grad():
            return _Trial(model).traits()
    except torch.OutOfMemoryError:
        raise
    except Differs as how:
        raise cannot_shard(model, str(how)) from None
    except Exception as error:  # Each model has its own way to need the whole sequence.
        if "'_Mask'" in str(error):
            raise cannot_shard(model, _READS_ITS_MASK) from error
        if any(x.is_meta for x in model.parameters()):
            raise UnsupportedError(
                f"model is a {type(model).__name__}, which has to be tried on a few tokens, but "
                "its weights are on the meta device. Load them on every rank first."
            ) from error
        raise cannot_shard(model, f"its trial on a shard raised {one_line(error)!r}") from error


@contextlib.contextmanager
def _in_trial(model: Any) -> Iterator[None]:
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
            stack.config._attn_implementation_internal = _NAME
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


class _Trial:
    def __init__(self, model: Any) -> None:
        self._model, self._stack = model, stack_of(model)
        words = self._stack.get_input_embeddings()
        draws = torch.rand(2, _TOKENS, generator=torch.Generator().manual_seed(0), device="cpu")
        self._device = model.device
        self._ids = (3 + draws * (min(words.num_embeddings, 1000) - 3)).long().to(self._device)
        self._positions = torch.arange(_TOKENS, device=self._device)[None]
        is_exact = model.dtype.itemsize > 2 and not torch.is_autocast_enabled(self._device.type)
        self._tolerance = 1e-3 if is_exact else 0.1

    def traits(self) -> Traits:
        self._check_it_is_called()
        ids, padding = self._ids.clone(), torch.ones_like(self._ids)
        padding[0, :3] = 0
        if type(pad := getattr(self._stack.config, "pad_token_id", None)) is int:
            ids[1, 7] = ids[0, :3] = pad % self._stack.get_input_embeddings().num_embeddings
        output, calls = self._run(ids, attention_mask=padding)
        if not calls:
            raise Differs("it doesn't use transformers' attention interface")
        is_causal = self._check_masks(calls, padding)
        numbering = self._numbering(ids, padding, output, calls)
        self._check_gradient()
        has_cache = is_causal and bool(getattr(self._stack.config, "use_cache", None) is not None)
        return Traits(
            is_causal=is_causal,
            has_cache=has_cache,
            reads_documents=self._reads_documents(),
            passes_keywords=all(x.has_keywords for x in calls),
            numbering=numbering,
            head_takes_shards=is_causal and self._head_takes_shards(),
            why_no_sharded_cache=self._why_no_sharded_cache() if has_cache else "it has none",
            why_no_training=self._why_no_training(),
        )

    def _run(self, ids: Tensor, **given: Any) -> tuple[Any, list[_Call]]:
        before = _calls.set([])
        try:
            output = self._stack(input_ids=ids, **{"use_cache": False, _NAME: True} | given)
            return output, _calls.get()
        finally:
            _calls.reset(before)

    def _check_it_is_called(self) -> None:
        """Our hooks go on the stack, and some heads reach past it."""

        def stop(*_: Any) -> None:
            raise _Called

        if self._stack is self._model and self._model.get_output_embeddings() is not None:
            raise Differs("its head isn't apart from its layers")
        with contextlib.suppress(_Called), self._stack.register_forward_pre_hook(stop):
            self._model(input_ids=self._ids)
            raise Differs(f"its head doesn't call its {type(self._stack).__name__}")

    def _check_masks(self, calls: list[_Call], padding: Tensor) -> bool:
        """Whether they are causal. Each must be the padding and the band that its layer names."""
        kinds = set()
        for _, mask, window, _ in calls:
            if not isinstance(mask, _Mask) or mask.padding is None:
                raise Differs("a layer gets a mask that wasn't made by transformers' functions")
            reach = window or _FAR + 1
            near = torch.tensor([0, 1, 2, *(window + n for n in (-1, 0, 1) if window), _FAR])
            offsets = torch.cat([near, -near]).to(self._device)
            queries = offsets.new_tensor([[_FAR + 1], [2 * _FAR - 10], [3 * _FAR]])
            sees = mask.sees(0, 0, queries, queries + offsets).expand(len(queries), len(offsets))
            band = offsets.abs() < reach
            kinds.add(is_causal := not sees[0, 1])
            expected = band & (offsets <= 0) if is_causal else band
            if not ((sees == expected).all() and mask.padding.bool().equal(padding.bool())):
                raise Differs("a layer's mask is more than padding and the window that it names")
        if len(kinds) > 1:
            raise Differs("only some of its layers are causal")
        return kinds.pop()

    def _numbering(self, ids: Tensor, padding: Tensor, whole: Any, calls: list[_Call]) -> Numbering:
        """The one with which a shard gives what its tokens gave among all the others."""
        for numbering in numberings_for(self._stack.config):
            positions = numbering(ids, padding, 0, self._stack.config).clamp(min=0)
            output, own = self._run_shard(ids[:, _SHARD], positions[:, _SHARD])
            pairs = [(output[0], whole[0])]
            for found, expected in zip(own, calls, strict=True):
                pairs += zip(_by_token(found.qkv), _by_token(expected.qkv), strict=True)
            # The shard's first token may be padding, which a layer may leave out.
            if all(self._is_close(a[:, 1:], b[:, _SHARD[1:]]) for a, b in pairs):
                return numbering
        raise Differs("a token's result depends on more than its own id and position")

    def _run_shard(self, ids: Tensor, positions: Tensor) -> tuple[Any, list[_Call]]:
        """As a parallel forward would"""
        mask = ids.new_empty((0, 0, 0, 0))
        with _RefusingPositions(len(_SHARD)):
            output, calls = self._run(ids, position_ids=positions, attention_mask=mask)
        if not all(x.has_keywords or x.mask is mask for x in calls):
            raise Differs("its attention is passed neither the forward's keywords nor its mask")
        results, pooler = dict(output), pooler_of(self._stack)
        if pooler and not pooler(output[0]).equal(results.pop(list(results)[1])):
            raise Differs("its pooler isn't given the last hidden states")
        for name, x in results.items():
            for each in filter(torch.is_tensor, tree_leaves(x)):
                if each.shape[:-1] not in ((2, len(_SHARD)), (2 * len(_SHARD),)):
                    raise Differs(f"its {name} isn't one for each token")
        return output, calls

    def _is_close(self, found: Tensor, expected: Tensor) -> bool:
        """In 16 bits, rounding may send a few tokens to other experts."""
        found, expected = found.flatten(2).float(), expected.flatten(2).float()
        errors = (found - expected).norm(dim=2) / expected.norm(dim=2).clamp(min=1e-20)
        worst = errors.max() if self._tolerance < 0.1 else errors.median(1).values.max()
        return bool(worst <= self._tolerance)

    def _check_gradient(self) -> None:
        words = self._stack.get_input_embeddings()
        probe = torch.zeros_like(words(self._ids), requires_grad=True)
        with torch.enable_grad(), words.register_forward_hook(lambda *x: x[-1] + probe):
            hidden = self._run(self._ids)[0][0]
            weights = torch.arange(hidden.shape[2], device=hidden.device).cos()
            [gradient] = torch.autograd.grad((hidden[0, 9] * weights).sum(), probe)
        gradient[0, 9] = 0
        if gradient.any():
            raise Differs("something other than attention mixes its tokens")

    def _reads_documents(self) -> bool:
        positions = (self._positions % 9).expand(2, -1)
        later, earlier = self._positions[0, 9], self._positions[0, 8]
        calls = self._run(self._ids, position_ids=positions)[1]
        if len(answers := {not x.mask.sees(0, 0, later, earlier) for x in calls}) > 1:
            raise Differs("only some of its layers keep packed documents apart")
        return answers.pop()

    def _head_takes_shards(self) -> bool:
        """Whether it gives a shard's sum of losses over the count that it is told."""
        if self._model.get_output_embeddings() is None or not self._model.can_generate():
            return False

        def cut(module: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> Any:
            del kwargs[_NAME]  # It raises unless the head passes keywords down.
            return type(output)(**{**output, "last_hidden_state": output[0][:, _SHARD]})

        given = {"input_ids": self._ids, "use_cache": False, _NAME: True}
        given |= {"attention_mask": torch.ones_like(self._ids)}
        labels = self._ids.roll(-1, 1)[:, _SHARD]
        # `Head` judges a forward that someone has put in the place of this one.
        forward = functools.partial(type(self._model).forward, self._model)
        with contextlib.suppress(Exception), contextlib.ExitStack() as undo:
            whole = forward(**given, labels=self._ids)
            logits = whole.logits.float()
            own = F.cross_entropy(logits[:, :-1].flatten(0, 1), self._ids[:, 1:].flatten())
            expected = F.cross_entropy(logits[:, _SHARD].flatten(0, 1), labels.flatten()) / 2
            undo.enter_context(self._stack.register_forward_hook(cut, with_kwargs=True))
            counts = {"num_items_in_batch": 2 * labels.numel(), "shift_labels": labels}
            found = forward(**given, labels=labels, **counts).loss
            # What the loss has beside the cross-entropy, as for a router, mustn't change.
            return bool((found - (whole.loss - own) - expected).abs() < self._tolerance**1.5 * own)
        return False

    def _why_no_sharded_cache(self) -> str | None:
        if takes_images(self._model):
            return "it takes images"
        cache = DynamicCache(config=self._stack.config)
        reason = "its cache holds other tensors than each layer's keys and values"
        with contextlib.suppress(Exception):
            given = {name_of_cache(self._stack): cache, "use_cache": True}
            calls = self._run(self._ids[:, :1], **given)[1]
            for layer, ((_, k, v), _, window, _) in zip(cache.layers, calls, strict=True):
                is_plain = k.equal(layer.keys) and v.equal(layer.values)
                if not is_plain or getattr(layer, "sliding_window", None) != window:
                    return reason
            return None
        return reason

    def _why_no_training(self) -> str | None:
        """We shard `nn.Dropout` and attention's. Every rank would draw any other noise alike."""
        for module in self._stack.modules():
            module.training = not isinstance(module, nn.Dropout)
        if _draws(functools.partial(self._run, self._ids), self._device):
            return "it draws random numbers outside nn.Dropout. Set its dropout rates to 0"
        return None


def _by_token(qkv: list[Tensor]) -> list[Tensor]:
    return [x.transpose(1, 2) for x in qkv]


def _draws(run: Any, device: torch.device) -> bool:
    module: Any = torch if device.type == "cpu" else torch.get_device_module(device)
    before = module.get_rng_state()
    run()
    return not module.get_rng_state().equal(before)


class _RefusingPositions(TorchFunctionMode):
    """A model that numbers its tokens itself may use those numbers only in a long sequence."""

    def __init__(self, tokens: int) -> None:
        super().__init__()
        self._tokens = tokens

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func is torch.arange and len(result) == self._tokens:
            raise Differs("it numbers its tokens itself, even when it is given position_ids")
        return result
