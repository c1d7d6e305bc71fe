"""Which of a model's calls of attention go to the router, and which of their tokens stay exact."""

import itertools
import re

from torch import nn

from ...common.errors import UnsupportedError
from ...common.sparsity import Sparsity
from ...compiler.logs import Log
from ...dispatch.arguments import Settings
from ...dispatch.sdpa_watchers import watchers
from ...execution.inputs import Inputs
from ..dispatch import Site
from ..plans.model_plan import ModelPlan, exists, modules_at, queries_and_keys
from .known import MIX_IN_THEIR_TEXT
from .steps import argument_in


class Routing:
    def __init__(self, options: Sparsity, sparse: tuple[str, ...], log: Log) -> None:
        self._share, self._sparse, self._log = options.share, sparse, log
        self._has_exact_text = options.exact_text is not False
        self.in_call = False

    def settings(self, site: Site, given: Inputs, exact: Settings) -> Settings:
        if not self.in_call:
            raise RuntimeError(
                "The model has sparsity, which needs it to be called as model(...), and not by "
                "its forward. Also call ringlet.set_attention_backend before torch.compile."
            )
        lengths = [site.streams.step.lengths.get(stream, 0) for stream in site.keys]
        if reason := _why_exact(site, given, sum(lengths)):
            self._log.say(f"has attention that stays exact despite sparsity, because {reason}")
            return exact
        if site.streams.is_padded(site.keys):  # The blocks wouldn't be those of one device.
            raise UnsupportedError(
                f"sparsity is {self._share}, and {' + '.join(site.keys)} have {lengths} tokens, "
                f"but it needs one of each for all {site.streams.mesh.size} ranks. Use a longer "
                "prompt, or lower degrees."
            )
        text = [n for n, stream in enumerate(site.keys) if stream not in self._sparse]
        span = None
        if text and self._has_exact_text:
            span = sum(lengths[: text[0]]), sum(lengths[: text[-1] + 1])
        return exact._replace(sparsity=self._share, exact_tokens=span)


def _why_exact(site: Site, given: Inputs, tokens: int) -> str | None:
    if given.mask is not None:
        return "it has a dense mask"
    if watchers():
        return "a TorchFunctionMode or a patch watches it"
    if not site.sharded and not given.q.shape[1] == given.k.shape[1] == tokens:
        return "it attends to other tokens than its layer's own, as an IP-Adapter does"
    return None


def sparse_layers(model: nn.Module, plan: ModelPlan, exact_layers: int) -> list[str]:
    """The paths of its self- and joint attention, but for that of the first blocks."""
    paths = [path for pattern in _joins(plan) for path in modules_at(model, pattern)]
    blocks = list(dict.fromkeys(map(_block_of, paths)))
    return [path for path in paths if _block_of(path) not in blocks[:exact_layers]]


def _block_of(path: str) -> str:
    return path.rpartition(".")[0]


def _joins(plan: ModelPlan) -> dict[str, tuple[str, ...]]:
    """The streams of each kind of layer that may be sparse."""
    sides = {pattern: queries_and_keys(text) for pattern, text in plan.attention.items()}
    return {
        x: keys for x, (ours, keys) in sides.items() if ours == keys and {*keys} & {*plan.sparse}
    }


def check_sparsity(model: nn.Module, plan: ModelPlan, options: Sparsity, name: str | None) -> None:
    """`name` is the model's in the tables of what is known."""
    subject = f"sparsity is {options.share}, but"
    if not _joins(plan):
        raise UnsupportedError(
            f"{subject} no plan tells which attention of {type(model).__name__} is over its image "
            "or video. Leave sparsity out, or first call ringlet.enable_parallelism with a "
            "plan=ringlet.diffusers.ModelPlan(..., sparse=...) that names that stream. For one "
            "device, its config is ringlet.ContextParallelConfig()."
        )
    if unknown := [stream for stream in plan.sparse if stream not in plan.split]:
        raise ValueError(f"plan has {unknown} in sparse. Choose from {list(plan.split)}.")
    is_formula = re.fullmatch(r"(\d+(\.\d*)? *- *)?\w+", plan.timestep)
    if options.exact_steps != 0 and not (is_formula and exists(model, argument_in(plan.timestep))):
        raise ValueError(
            f"{subject} the plan's timestep is {plan.timestep!r}, from which the first steps can't "
            f"be told. Name an argument of {type(model).__name__}, as 't', or as '1 - t' if it "
            "rises to 1. Or pass exact_steps=0."
        )
    if options.exact_text is False:
        return
    for streams in _joins(plan).values():
        runs = [is_sparse for is_sparse, _ in itertools.groupby(x in plan.sparse for x in streams)]
        if name in MIX_IN_THEIR_TEXT or runs.count(False) > 1:
            raise UnsupportedError(
                f"{subject} {type(model).__name__} mixes its text with its other tokens, so the "
                "text can't be kept exact. Pass exact_text=False."
            )
