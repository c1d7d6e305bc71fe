"""Every transformer, UNet and ControlNet of diffusers, tiny and on real ranks, against one process.

    python -m tests.sweeps.diffusers_models [CLASS ...]

It prints a verdict for each class, and then the counts. It fails if any is wrong, refused or
crashes. Beside a match are the largest error, and the part of one process's attention and of its
other matmuls and convolutions that the busiest of 4 ranks still computes.
"""

import argparse
import collections
import contextlib
import logging
import sys
import warnings
from unittest import mock

import diffusers
import torch
from torch.nn.attention import flex_attention
from torch.overrides import TorchFunctionMode
from torch.utils import flop_counter
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode,
)
from torch.utils._pytree import tree_leaves

import ringlet
from ringlet.diffusers import ContextParallelConfig as Config
from ringlet.diffusers.plans import PLANS
from ringlet.execution import executor
from tests.support.processes import Ranks
from tests.sweeps import tiny_diffusers as tiny

VERDICTS = {
    "matches": "every output equals the untouched model's, and each rank computes less",
    "runs whole": "the outputs are equal, but each rank computes all that one process does",
    "not tried": "it has no tiny case, or the case doesn't run in one process",
    "REFUSED": "Ringlet raised UnsupportedError",
    "CRASHES": "it runs in one process, and not in parallel",
    "WRONG": "an output differs",
}
STRATEGIES = {
    f"ring {ring} x Ulysses {ulysses}": Config(ring, ulysses)
    for ring, ulysses in [(2, 1), (1, 2), (3, 1), (1, 3), (4, 1), (2, 2), (1, 4)]
}
TOLERANCE = 1e-5  # of an output's largest value, in float32
ONLY_WEIGHTS = "MotionAdapter", "ControlNetXSAdapter"  # parts of UNets, with no forward to run

Run = collections.namedtuple("Run", "outputs flops")


class CountingFlops(TorchDispatchMode):
    """Of attention and of the rest. torch's own counter adds hooks, and skips a CPU's attention."""

    def __init__(self):
        super().__init__()
        self.flops = collections.Counter()

    @contextlib.contextmanager
    def everywhere(self):
        def forward(*arguments, original=executor.forward):
            """To a mode this is one operator, so the mode enters it again."""
            with contextlib.nullcontext() if _get_current_dispatch_mode() is self else self:
                return original(*arguments)

        def flex(query, key, value, original=flex_attention.flex_attention, **options):
            """This can't run under a mode."""
            self._count_attention(query, key, value)
            with _disable_current_modes():
                return original(query, key, value, **options)

        with (
            mock.patch.object(executor, "forward", forward),
            mock.patch.object(flex_attention, "flex_attention", flex),
            self,
        ):
            yield

    def _count_attention(self, query, key, value):
        pairs = query.shape[:-1].numel() * key.shape[-2]
        self.flops["attention"] += 2 * pairs * (key.shape[-1] + value.shape[-1])

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        operator = function.overloadpacket
        if operator is torch.ops.aten.matmul:  # Inside an operator, it isn't decomposed yet.
            with self:
                return function.decompose(*args)
        result = function(*args, **kwargs or {})
        if operator is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu:
            self._count_attention(*args[:3])
        elif count := flop_counter.flop_registry.get(operator):
            is_attention = operator is torch.ops.aten.bmm
            flops = count(*args, **kwargs or {}, out_val=result)
            self.flops["attention" if is_attention else "rest"] += flops
        return result


class LosingAKey(TorchFunctionMode):
    """A fault that the comparison must be able to see."""

    reached = False

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function is torch.nn.functional.scaled_dot_product_attention:
            kwargs |= dict(zip(("query", "key", "value", "attn_mask"), args, strict=False))
            args, self.reached = (), True
            kwargs["value"] = kwargs["value"].index_fill(-2, torch.tensor([0]), 0)
        return function(*args, **kwargs)


@torch.no_grad()
@mock.patch.object(torch.Tensor, "bfloat16", lambda x: x)  # SANA-WM rounds its q, k and v.
def run(name, config=None, counted=False):
    model, given, counter = tiny.build(name), tiny.input_for(name), CountingFlops()
    if config:
        ringlet.enable_parallelism(model, config)
    with counter.everywhere() if counted else contextlib.nullcontext():
        return Run(_tensors(model(**given)), counter.flops)


def _tensors(output):
    return [x for x in tree_leaves(output) if torch.is_tensor(x)]


def error_of(outputs, expected):
    if [x.shape for x in outputs] != [x.shape for x in expected]:
        return torch.inf
    pairs = [(x, y) for x, y in zip(outputs, expected, strict=True) if y.numel()]
    errors = torch.stack([(x - y).abs().max() / y.abs().max().clamp(min=1e-30) for x, y in pairs])
    return errors.nan_to_num(torch.inf).max().item()


def shares(by_rank, expected):
    """The busiest rank's part of each kind of work."""
    return {
        work: max(x.flops[work] for x in by_rank) / flops
        for work, flops in sorted(expected.flops.items())
    }


@torch.no_grad()
def _untouched(name):
    expected = run(name, counted=True)
    if not all(x.isfinite().all() for x in expected.outputs):
        raise ValueError("its output isn't finite")
    model, given = tiny.build(name), tiny.input_for(name)
    with LosingAKey() as fault:
        faulty = _tensors(model(**given))
    if fault.reached and error_of(faulty, expected.outputs) < 100 * TOLERANCE:
        raise ValueError("its attention hardly affects its output")
    return expected


def judge(kind, ranks, strategies):
    """A verdict and its reason."""
    try:
        cases = {name: _untouched(name) for name in tiny.cases_of(kind)}
    except Exception as error:
        return "not tried", _brief(f"{type(error).__name__}: {error}")
    if not cases:
        return "not tried", "it has no case"
    worst, parts = 0.0, []
    for name, expected in cases.items():
        # Counting changes how Ringlet is called, so it gets a run of its own.
        runs = [(strategy, False) for strategy in strategies] + [(list(strategies)[-1], True)]
        for strategy, counted in runs:
            config = strategies[strategy]
            pool = ranks(config.ring_degree * config.ulysses_degree)
            by_rank, failures = zip(*pool.attempt(run, name, config, counted), strict=True)
            where = f"{name.removeprefix(kind)} {strategy}".strip()
            if failure := next(filter(None, failures), None):
                pool.close()  # Its ranks may be out of step.
                verdict = "REFUSED" if "UnsupportedError: " in failure else "CRASHES"
                return verdict, f"{where}: {_brief(failure.splitlines()[-1])}"
            worst = max(worst, *(error_of(x.outputs, expected.outputs) for x in by_rank))
            if worst > TOLERANCE:
                return "WRONG", f"{where}: {worst:.0e}"
        parts.append(shares(by_rank, expected))
    reason = ", ".join([f"{worst:.0e}", *(f"{k} {x:.2f}" for k, x in parts[0].items())])
    is_shared = all(min(x.values(), default=1) < 1 for x in parts)
    return "matches" if is_shared else "runs whole", reason


def _brief(text):
    return " ".join(text.split())[:200]


def quiet():
    warnings.simplefilter("ignore")
    logging.disable()
    torch.set_num_threads(1)


@contextlib.contextmanager
def pools():
    """A function from a size to that many ranks."""
    started = {}

    def ranks(size):
        if size not in started or started[size].closed:
            started[size] = Ranks(size, timeout=60)
            started[size].run(quiet)
        return started[size]

    try:
        yield ranks
    finally:
        for pool in started.values():
            pool.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("classes", nargs="*", help="names of classes; by default, all")
    parser.add_argument("--quick", action="store_true", help="only ring 2 x Ulysses 2")
    arguments = parser.parse_args()
    quiet()
    if unknown := set(arguments.classes) - set(tiny.model_classes()):
        parser.error(f"diffusers has no model {', '.join(sorted(unknown))}")

    strategies = {k: x for k, x in STRATEGIES.items() if x == Config(2, 2) or not arguments.quick}
    counts = collections.defaultdict(collections.Counter)
    with pools() as ranks:
        for folder in tiny.FOLDERS:
            for kind in tiny.model_classes(folder):
                if kind in ONLY_WEIGHTS or kind not in (arguments.classes or [kind]):
                    continue
                way = "full plan" if kind in PLANS else "fallback"
                verdict, reason = judge(kind, ranks, strategies)
                counts[folder, way][verdict] += 1
                print(f"{kind:42} {way:10} {verdict:11} {reason}", flush=True)
    print(f"\ndiffusers {diffusers.__version__}, torch {torch.__version__}")
    print(" " * 24, *(f"{verdict:>10}" for verdict in VERDICTS))
    for (folder, way), row in sorted(counts.items(), reverse=True):
        print(f"{folder:13} {way:10}", *(f"{row[verdict]:10}" for verdict in VERDICTS))
    print(*(f"{verdict}: {meaning}" for verdict, meaning in VERDICTS.items()), sep="\n")
    return int(any(verdict.isupper() for row in counts.values() for verdict in row))


if __name__ == "__main__":
    from tests.sweeps import diffusers_models  # Ranks find its functions under this name.

    sys.exit(diffusers_models.main())
