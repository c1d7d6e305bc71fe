"""The feed-forward modules that are known to treat each token alone, and sharing a call of one."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...attachments import known
from ...attachments.watch import TABLES, global_tables
from ...dispatch.sdpa_watchers import watchers
from ...parallel.mesh import Mesh
from ...parallel.sharding import Sharding
from .. import internals
from ..known_hooks import is_known_hook
from .shares import gains, split

# Classes in `diffusers.models`. Several of its files have a `FeedForward`.
_FEED_FORWARDS = """
    AceStepMLP AudioDiTFeedForward AuraFlowFeedForward Cosmos3VLTextMLP ErnieImageFeedForward
    FeedForward Flux2FeedForward Flux3FeedForward HiDreamImageFeedForwardSwiGLU Ideogram4MLP
    Kandinsky5FeedForward KandinskyS2VFeedForward Krea2SwiGLU LuminaFeedForward OmniGenFeedForward
    QwenImage21SwiGLUFeedForward SanaWMMlp StableAudio3FeedForward
""".split()  # noqa: SIM905
_ACTIVATIONS = """
    ApproximateGELU FP32SiLU Flux2SwiGLU Flux3SwiGLU GEGLU GELU LinearActivation SwiGLU
""".split()  # noqa: SIM905
# These take [tokens, features]. Another's rows may be a batch, or the tokens routed to an expert.
_PACKED = ("Cosmos3VLTextMLP", "KandinskyS2VFeedForward")
_MOVING_WEIGHTS = ("diffusers.hooks.group_offloading.", "diffusers.hooks.layerwise_casting.")
_FLOP_COUNTER = "torch.utils.module_tracker."


def is_feed_forward(kind: type) -> bool:
    return _is_stock(kind, _FEED_FORWARDS)


def _is_stock(kind: type, names: list[str]) -> bool:
    return kind.__module__.startswith("diffusers.models.") and kind.__name__ in names


def why_whole(feed_forward: nn.Module) -> str | None:
    """What in it isn't known to treat each token alone."""
    hooks = [hook for table in global_tables().values() for hook in table.values()]
    for module in feed_forward.modules():
        if not _is_tokenwise(module):
            return f"the layer {type(module).__name__}"
        for hook in internals.hooks_on(module).values():
            if not (is_known_hook(hook) and known.home_of(hook).startswith(_MOVING_WEIGHTS)):
                return f"the hook {type(hook).__name__}"
        hooks += [hook for table in TABLES for hook in getattr(module, table).values()]
    for hook in hooks:
        hook = getattr(hook, "func", hook)  # Another model's guard may stand in for it.
        if not (known.is_known_hook(hook) or known.home_of(hook) == _FLOP_COUNTER):
            return f"the hook {getattr(hook, '__qualname__', type(hook).__name__)}"
    return None


def _is_tokenwise(module: nn.Module) -> bool:
    """With no plan, nothing vouches for the other layers of diffusers and transformers."""
    is_theirs = known.home_of(type(module).forward).startswith(("diffusers.", "transformers."))
    if is_theirs and not _is_stock(type(module), _FEED_FORWARDS + _ACTIVATIONS):
        return False
    return known.is_known_module(module, "diffusers.models.") and not known.may_be_refused(module)


class FeedForwardShare:
    """Called in place of the module's `__call__`."""

    def __init__(self, module: nn.Module) -> None:
        layers = list(module.modules())
        self._dropouts = [x for x in layers if isinstance(x, nn.Dropout) and x.p]
        linears = [x for x in layers if isinstance(x, nn.Linear)]
        self._flops = sum(2 * x.in_features * x.out_features for x in linears)  # of one token
        self._fewest_dims = 2 if type(module).__name__ in _PACKED else 3
        # PEFT's hooks hand a layer an adapter or a task for each sample.
        hooks = [hook for x in layers for hook in x._forward_pre_hooks.values()]
        self._keeps_batch = any(known.home_of(hook).startswith("peft.") for hook in hooks)

    def __call__(self, mesh: Callable[[], Mesh], call: Any, args: Any, kwargs: Any) -> Any:
        if len(args) != 1 or kwargs or not self._shares(mesh(), x := args[0]):
            return call(*args, **kwargs)
        dim = x.dim() - 2
        if x.shape[0] > x.shape[dim] and not self._keeps_batch:  # tokens first, or a few frames
            dim = 0
        if x.shape[dim] < mesh().size:
            return call(x)
        sharding = Sharding(mesh(), x.shape[dim])
        return sharding.gather(call(split(sharding, x, dim)), dim)

    def _shares(self, mesh: Mesh, x: Any) -> bool:
        if type(x) is not Tensor or x.dim() < self._fewest_dims:
            return False
        if any([dropout.training for dropout in self._dropouts]):
            return False  # Whole, it draws the mask of one process.
        if any([isinstance(watcher, TorchFunctionMode) for watcher in watchers()]):
            return False  # A mode may do anything to any function.
        return gains(mesh, x.numel() // x.shape[-1] * self._flops, x.numel(), x)
