"""What is attached to a model, and whether that lets a branch leave calls or samples to others."""

import types
from typing import Any

from torch import nn

from ...attachments import known
from ...attachments.watch import FORWARD_TABLES, Watch, global_tables
from .. import internals
from ..known_hooks import is_known_hook, skips_layers
from .observers import UsersHook

_LIBRARIES = ("torch.", "diffusers.", "transformers.", "peft.", "bitsandbytes.", "ringlet.")
# Their state for a sample depends on no other sample.
_SAMPLEWISE_CACHES = ("pyramid_attention_broadcast", "taylorseer_cache", "mag_cache")


class Survey:
    """It is made anew whenever `is_current` fails, which takes no loop in Python."""

    def __init__(self, model: nn.Module) -> None:
        self.obstacle: str | None = None  # why every branch has to run every call
        self.mixes_samples = False
        self.hooks: list[UsersHook] = []
        self.caches: list[Any] = []  # one hook for each state
        self.skipped_layers: list[str] = []
        self.ip_adapters: list[Any] = []  # their processors
        self._stock: dict[type, bool] = {}
        paths = {module: path or "the model" for path, module in model.named_modules()}
        for module, path in paths.items():
            self._look_at(module, path)
        for name in FORWARD_TABLES:
            self._find_hooks(None, "every module", name, global_tables()[name])
        self._watch = Watch(list(paths))
        self._attention = [vars(x) for x in paths if "processor" in vars(x)]
        self._norms = [x for x in paths if "track_running_stats" in vars(x)]
        self._registries = [internals.hooks_on(x) for x in paths if "forward" in vars(x)]
        self._classes = [type(model), *(x for x in self._stock if hasattr(x, "forward"))]
        self._marks = self._read_marks()

    def is_current(self) -> bool:
        return not self._watch.has_changed() and self._marks == self._read_marks()

    def _read_marks(self) -> list[Any]:
        return [
            [x["processor"] for x in self._attention],
            [x.training for x in self._norms],
            list(map(dict, self._registries)),
            [x.forward for x in self._classes],
        ]

    def _look_at(self, module: nn.Module, path: str) -> None:
        """A guider causes two surveys a step, so this avoids torch's slow `__getattr__`."""
        own = vars(module)
        is_wrapped = "forward" in own
        if not self._is_stock(type(module)) or (is_wrapped and not _has_stock_forward(module)):
            self._stop(f"the forward of {path} isn't diffusers' own, and may keep state")
        is_torchs = type(module).__module__.startswith("torch.nn.modules.")
        if (is_wrapped or not is_torchs) and known.may_be_refused(module):
            self._stop(f"{path} has an adapter that may keep state or draw random numbers")
        if isinstance(module, nn.modules.dropout._DropoutNd) and module.training and module.p:
            self._stop(f"{path} draws random numbers until you call `eval()` on the model")
        if own.get("track_running_stats") and module.training:
            self._stop(f"{path} gathers statistics until you call `eval()` on the model")
        if isinstance(module, nn.modules.batchnorm._BatchNorm) and not module.track_running_stats:
            self.mixes_samples = True
        if (processor := own.get("processor", module._modules.get("processor"))) is not None:
            kind = getattr(vars(processor).get("_ringlet"), "own_class", type(processor))
            if not self._is_stock(kind):
                self._stop(f"{path} has a {kind.__name__}, which may keep state")
            elif "IPAdapter" in kind.__name__:
                self.ip_adapters.append(processor)
            # The processors of the PAG pipelines, and those that pipelines define, split the batch.
            is_general = kind.__module__.startswith(("diffusers.models.", "ringlet."))
            self.mixes_samples |= not is_general or any("PAG" in x.__name__ for x in kind.__mro__)
        for name in FORWARD_TABLES:
            self._find_hooks(module, path, name, getattr(module, name))
        for hook in internals.hooks_on(module).values() if is_wrapped else ():
            self._look_at_model_hook(hook, path)

    def _find_hooks(self, module: nn.Module | None, path: str, name: str, table: Any) -> None:
        self.hooks += [
            UsersHook(module, path, name, table, key)
            for key, hook in table.items()
            if not known.is_known_hook(hook)
        ]

    def _look_at_model_hook(self, hook: Any, path: str) -> None:
        home = next((x.__module__ for x in type(hook).__mro__ if "diffusers." in x.__module__), "")
        home = home.rpartition(".")[2]
        if not is_known_hook(hook):
            self._stop(f"{path} has a {type(hook).__name__}, which may keep state")
        elif skips_layers(hook):
            self.skipped_layers.append(path)
            if 0 < hook.dropout < 1:
                self._stop(f"{path} is skipped with a dropout, which draws random numbers")
        elif home == "faster_cache":
            self._stop("FasterCache computes one branch from the other")
        elif hook._is_stateful:
            manager = getattr(hook, "state_manager", hook)
            if all(manager is not getattr(x, "state_manager", x) for x in self.caches[-1:]):
                self.caches.append(hook)
            is_calibrating = getattr(getattr(hook, "config", None), "calibrate", False)
            self.mixes_samples |= home not in _SAMPLEWISE_CACHES or is_calibrating

    def _stop(self, obstacle: str) -> None:
        self.obstacle = self.obstacle or obstacle

    def _is_stock(self, kind: type) -> bool:
        """Whether all its methods are a library's."""
        if kind not in self._stock:
            self._stock[kind] = all(
                known.home_of(method).startswith(_LIBRARIES)
                for base in kind.__mro__
                for name, method in vars(base).items()
                if isinstance(method, types.FunctionType)
                and name != "__init__"
                and (name in ("forward", "__call__") or not base.__module__.startswith(_LIBRARIES))
            )
        return self._stock[kind]


def _has_stock_forward(module: nn.Module) -> bool:
    """Past diffusers' hooks, which are judged apart, and those of accelerate that move tensors."""
    forward = known.forward_of(module)
    while known.home_of(forward).startswith("diffusers.hooks.") and hasattr(forward, "__wrapped__"):
        forward = forward.__wrapped__
    if known.home_of(forward) == "accelerate.hooks." and known._only_moves(module._hf_hook):
        forward = module._old_forward
    return known.home_of(forward).startswith(_LIBRARIES)
