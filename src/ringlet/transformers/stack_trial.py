"""Trying whether a model that we don't know can run on a shard of its tokens.

Note [The trial of a stack]
The model runs on a few tokens, with a stand-in for attention that mixes none. If nothing else mixes
them either, and positions come only from `position_ids`, then:

- No output has a gradient for another token, or changes with one. That is exact in any dtype.
- Some tokens on their own give the same q, k and v in every layer as they did among all the others.

Each layer's mask is a function of positions, which is asked about ones far beyond those tokens.
"""

import contextlib
import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from transformers.cache_utils import DynamicCache

from ..common.errors import UnsupportedError, one_line
from .arguments import name_of_cache
from .numbering import Numbering, numberings_for
from .pooler import pooler_of
from .stack import Traits, cannot_shard, stack_of, takes_images
from .stand_ins import KEYWORD, READS_ITS_MASK, LayerCall, StandInMask, run_stack, with_stand_ins
from .trial import Differs

_TOKENS, _SHARD = 17, [2, 3, 4, 5, 11, 12, 13]  # Few models have either count as another size.
_FAR = 2**20 + 5
_DEPENDS_ON_OTHERS = "a token's result depends on more than its own id and position"
# Shorter input gets other GEMM kernels. In 16 bits, their rounding adds up from layer to layer: to
# 0.07 of a token's norm in pretrained models of 12 and of 30 layers.
_ROUNDING_IN_A_LAYER, _ROUNDING_IN_FP32 = 0.05, 1e-3


class _Called(Exception):
    pass


def try_stack(model: Any) -> Traits:
    """It raises if the model can't be sharded, and leaves it as it was."""
    try:
        with with_stand_ins(model), torch.inference_mode(False), torch.no_grad():
            return _Trial(model).traits()
    except torch.OutOfMemoryError:
        raise
    except Differs as how:
        raise cannot_shard(model, str(how)) from None
    except Exception as error:  # Each model has its own way to need the whole sequence.
        if "'StandInMask'" in str(error):
            raise cannot_shard(model, READS_ITS_MASK) from error
        if any(x.is_meta for x in model.parameters()):
            raise UnsupportedError(
                f"model is a {type(model).__name__}, which has to be tried on a few tokens, but "
                "its weights are on the meta device. Load them on every rank first."
            ) from error
        raise cannot_shard(model, f"its trial on a shard raised {one_line(error)!r}") from error


class _Trial:
    def __init__(self, model: Any) -> None:
        self._model, self._stack = model, stack_of(model)
        words = self._stack.get_input_embeddings()
        draws = torch.rand(2, _TOKENS, generator=torch.Generator().manual_seed(0), device="cpu")
        self._device = model.device
        self._ids = (3 + draws * (min(words.num_embeddings, 1000) - 3)).long().to(self._device)
        self._positions = torch.arange(_TOKENS, device=self._device)[None]
        # After a layer of experts, bits may differ: other tokens change its GEMMs and its sums.
        self._has_experts = any("expert" in name for name, _ in self._stack.named_modules())
        self._run = functools.partial(run_stack, self._stack)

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
        numbering = self._numbering(ids, padding, calls)
        self._check_shard(ids, self._numbered(numbering, ids, padding), output, calls)
        self._check_mixing()
        has_cache = is_causal and getattr(self._stack.config, "use_cache", None) is not None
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

    def _check_it_is_called(self) -> None:
        """Our hooks go on the stack, and some heads reach past it."""

        def stop(*_: Any) -> None:
            raise _Called

        if self._stack is self._model and self._model.get_output_embeddings() is not None:
            raise Differs("its head isn't apart from its layers")
        with contextlib.suppress(_Called), self._stack.register_forward_pre_hook(stop):
            self._model(input_ids=self._ids)
            raise Differs(f"its head doesn't call its {type(self._stack).__name__}")

    def _check_masks(self, calls: list[LayerCall], padding: Tensor) -> bool:
        """Whether they are causal. Each must be the padding and the band that its layer names."""
        kinds = set()
        for _, mask, window, _ in calls:
            if not isinstance(mask, StandInMask) or mask.padding is None:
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

    def _numbering(self, ids: Tensor, padding: Tensor, calls: list[LayerCall]) -> Numbering:
        """The one that changes no bit. In 16 bits, a wrong one might pass for rounding."""
        for numbering in numberings_for(self._stack.config):
            positions = self._numbered(numbering, ids, padding)
            again = self._run(ids, attention_mask=padding, position_ids=positions)[1]
            if self._are_equal(again, calls, padding.bool()):
                return numbering
        raise Differs(_DEPENDS_ON_OTHERS)

    def _are_equal(self, found: list[LayerCall], expected: list[LayerCall], tokens: Any) -> bool:
        pairs = list(zip(found, expected, strict=True))[: 1 if self._has_experts else None]
        return all(
            a[tokens].equal(b[tokens]) for x, y in pairs for a, b in zip(x.qkv, y.qkv, strict=True)
        )

    def _numbered(self, numbering: Numbering, ids: Tensor, padding: Tensor) -> Tensor:
        return numbering(ids, padding, 0, self._stack.config).clamp(min=0)

    def _check_shard(
        self, ids: Tensor, positions: Tensor, whole: Any, calls: list[LayerCall]
    ) -> None:
        output, own = self._run_shard(ids[:, _SHARD], positions[:, _SHARD])
        layers = [(x.qkv, y.qkv) for x, y in zip(own, calls, strict=True)]
        for depth, results in enumerate([*layers, ([output[0]], [whole[0]])], 1):
            for found, expected in zip(*results, strict=True):
                # The shard's first token may be padding, which a layer may leave out.
                if not self._is_close(found[:, 1:], expected[:, _SHARD[1:]], depth):
                    raise Differs(_DEPENDS_ON_OTHERS)

    def _run_shard(self, ids: Tensor, positions: Tensor) -> tuple[Any, list[LayerCall]]:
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

    def _is_close(self, found: Tensor, expected: Tensor, depth: int = 1) -> bool:
        found, expected = found.flatten(2).float(), expected.flatten(2).float()
        errors = (found - expected).norm(dim=2) / expected.norm(dim=2).clamp(min=1e-20)
        if self._model.dtype.itemsize > 2 and not torch.is_autocast_enabled(self._device.type):
            return bool(errors.max() <= _ROUNDING_IN_FP32)
        # Rounding may also send a few tokens to other experts.
        return bool(errors.median(1).values.max() <= _ROUNDING_IN_A_LAYER * depth**0.5)

    def _check_mixing(self) -> None:
        others = self._ids.flip(0)
        others[0, 9] = self._ids[0, 9]
        (found, again), (expected, calls) = self._run(others), self._run(self._ids)
        is_same = self._has_experts or found[0][0, 9].equal(expected[0][0, 9])
        if not (is_same and self._are_equal(again, calls, (0, 9))):
            raise Differs(_DEPENDS_ON_OTHERS)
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
            del kwargs[KEYWORD]  # It raises unless the head passes keywords down.
            return type(output)(**{**output, "last_hidden_state": output[0][:, _SHARD]})

        given = {"input_ids": self._ids, "use_cache": False, KEYWORD: True}
        given |= {"attention_mask": torch.ones_like(self._ids)}
        labels = self._ids.roll(-1, 1)[:, _SHARD]
        # `Head` judges a forward that someone has put in the place of this one.
        forward = functools.partial(type(self._model).forward, self._model)
        with contextlib.suppress(Exception), contextlib.ExitStack() as undo:
            whole = forward(**given, labels=self._ids)
            logits = whole.logits.float()
            own = F.cross_entropy(logits[:, :-1].flatten(0, 1), self._ids[:, 1:].flatten())
            undo.enter_context(self._stack.register_forward_hook(cut, with_kwargs=True))
            counts = {"num_items_in_batch": 2 * labels.numel(), "shift_labels": labels}
            found = forward(**given, labels=labels, **counts)
            expected = F.cross_entropy(found.logits.float().flatten(0, 1), labels.flatten()) / 2
            # What the loss has beside the cross-entropy, as for a router, mustn't change.
            error = (found.loss - (whole.loss - own) - expected).abs()
            return bool(error < 1e-4 * own) and self._is_close(found.logits, logits[:, _SHARD])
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
                is_plain = k.transpose(1, 2).equal(layer.keys) and v.transpose(1, 2).equal(
                    layer.values
                )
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


def _draws(run: Any, device: torch.device) -> bool:
    modules: list[Any] = (
        [torch] if device.type == "cpu" else [torch, torch.get_device_module(device)]
    )
    before = [x.get_rng_state() for x in modules]
    run()
    return not all(x.get_rng_state().equal(y) for x, y in zip(modules, before, strict=True))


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
