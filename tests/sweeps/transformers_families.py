"""Every transformers family, tiny and on one device: `attn_implementation="ringlet"` against eager.

    python -m tests.sweeps.transformers_families [FAMILY ...]

It prints a verdict for each family, and then the counts. It fails if any is wrong or crashes.
"""

import argparse
import collections
import contextlib
import gc
import logging
import multiprocessing
import os
import resource
import sys
import warnings

import huggingface_hub.constants
import psutil
import torch
import transformers
from torch.utils._pytree import tree_leaves

import ringlet
from tests.sweeps import tiny_transformers as tiny

VERDICTS = {
    "matches": "Ringlet ran, its result mattered, and the output equals eager's",
    "own attention": "the output equals eager's, and the model never called Ringlet",
    "refused": "loading raised UnsupportedError",
    "not tried": "no tiny model ran on eager attention, or attention didn't affect its output",
    "WRONG": "the output differs from eager's",
    "CRASHES": "it runs on eager attention, and not on Ringlet's",
}
TOLERANCE = 2e-4  # relative, in float32


def judge(family, progress=lambda: None):
    """A verdict and its reason. `progress` is called once the family has run on eager."""
    try:
        kind, config, model, cases, expected = _first_that_runs(family)
    except Exception as error:
        return "not tried", _brief(error)
    progress()
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            ours = tiny.build(kind, config, "ringlet")
    except ringlet.UnsupportedError as error:
        return "refused", _brief(error)
    except Exception as error:
        return "CRASHES", f"loading: {_brief(error)}"
    ours.load_state_dict(model.state_dict())
    models = {"": ours}
    with contextlib.suppress(ringlet.UnsupportedError):
        model.set_attn_implementation("ringlet")
        models["switched, "] = model
    errors, called = {}, []
    for way, subject in models.items():
        for name, case in cases.items():
            try:
                with _spying(calls := []):
                    errors[way + name] = _difference(case(subject), expected[name])
            except Exception as error:
                return "CRASHES", f"{way}{name}: {_brief(error)}"
            called += [name] if calls and not way else []
    worst = max(errors, key=errors.get)
    reason = f"{errors[worst]:.0e} in {', '.join(cases)}"
    reason += next((f". {x.message}" for x in caught if "So it runs" in str(x.message)), "")
    if errors[worst] > TOLERANCE:
        return "WRONG", ", ".join(f"{k}: {x:.0e}" for k, x in errors.items() if x > TOLERANCE)
    if not called:
        return "own attention", reason
    with _spying([], blind=True):
        if any(_difference(cases[x](ours), expected[x]) > 10 * TOLERANCE for x in called):
            return "matches", reason
    return "not tried", "uniform attention gives the same output"


def _first_that_runs(family):
    kind, failures, found = tiny.model_class(family), [], None
    for make in tiny.tiny_configs(family, kind):
        try:
            model = tiny.build(kind, config := make(), "eager")
            cases, expected = _cases(model)
        except Exception as error:
            failures.append(error)
            continue
        if "plain" in cases:
            return kind, config, model, cases, expected
        found = found or (kind, config, model, cases, expected)  # Only some of its parts ran.
        if not tiny.inputs_for(model) or model.num_parameters() > 3e6:
            break
    if not found:
        raise failures[0]
    return found


def _cases(model):
    """Functions from a model to its outputs, by name, and what each gives on eager attention."""
    cases, expected, failures = {}, {}, []

    def add(name, case):
        try:
            with _spying(calls := [], name="eager"):
                outputs = case(model)
            if not outputs or any(x.isnan().any() for x in outputs):
                raise ValueError("eager gives NaN, or nothing")
        except Exception as error:
            failures.append(error)
            return False
        cases[name], expected[name] = case, outputs
        reached.update(calls)
        return True

    reached = set()
    for path, part in model.named_modules():
        # A tower that the whole model's input didn't reach is tried alone.
        is_model = isinstance(part, transformers.PreTrainedModel)
        if not is_model or (path and not reached.isdisjoint(part.modules())):
            continue
        if path and not any(hasattr(x, "is_causal") for x in part.modules()):
            continue
        for given in tiny.inputs_for(part):
            variants = _variants(path, part, given)
            if add(*next(variants)):
                for variant in variants:
                    add(*variant)
                break
    if not cases:
        raise failures[0] if failures else LookupError("no guess at its input fits")
    return cases, expected


def _variants(path, part, given):
    def forward(given, real=None):
        return lambda model: _outputs(model.get_submodule(path), given, real)

    prefix = path and f"{path} "
    # In transformers 5.17, Moshi's eager attention is causal only if it is given a mask.
    is_optional = part.config.model_type != "moshi"
    plain = {k: x for k, x in given.items() if k != "attention_mask" or not is_optional}
    yield f"{prefix}plain", forward(plain)
    if "attention_mask" not in given:
        return
    mask = given["attention_mask"].clone()
    mask[1, mask.shape[1] * tiny.REAL // tiny.TOKENS :] = 0
    yield f"{prefix}padded", forward(given | {"attention_mask": mask}, mask.bool())
    if path or not part.can_generate() or "input_ids" not in given:
        return
    if not part.config.is_encoder_decoder:
        yield "last logits", forward(plain | {"logits_to_keep": 3})
    options = {"max_new_tokens": 3, "do_sample": False, "num_beams": 1, "pad_token_id": 0}
    options |= {"return_dict_in_generate": True, "output_logits": True, "eos_token_id": None}
    prompt = {"input_ids": given["input_ids"], "attention_mask": mask}
    if part.config.is_encoder_decoder:
        prompt["decoder_start_token_id"] = 2
    else:
        prompt["attention_mask"] = mask.flip(1)
    yield "generate", lambda model: list(model.generate(**prompt, **options).logits)


def _outputs(model, given, real):
    torch.manual_seed(0)  # Some models mask or sample at random, even in eval mode.
    with torch.no_grad():
        output = model(
            **{name: x.clone() if torch.is_tensor(x) else x for name, x in given.items()}
        )
    if isinstance(output, dict):  # A few always return attention's weights, which only eager has.
        output = [x for name, x in output.items() if "attentions" not in name]
    found = [x for x in tree_leaves(output) if torch.is_tensor(x) and x.is_floating_point()]
    return [x[real] if real is not None and x.shape[:2] == real.shape else x for x in found]


def _difference(outputs, expected):
    worst = 0.0
    for x, y in zip(outputs, expected, strict=True):
        finite = y.abs() < 1e30  # Some logits are ruled out with a huge negative number.
        error = (x[finite] - y[finite]).double().norm() / y[finite].double().norm().clamp(min=1e-30)
        worst = max(worst, error.nan_to_num(torch.inf).item())
    return worst


@contextlib.contextmanager
def _spying(calls, name="ringlet", blind=False):
    """Note the layers that call an attention function. `blind` makes its weights uniform."""
    interface = transformers.AttentionInterface
    original = interface.get_interface

    def get_interface(self, asked, default):
        function = original(self, asked, default)

        def spy(module, *args, **kwargs):
            calls.append(module)
            if name == "eager" and len(args) > 3 and getattr(args[3], "dtype", 0) is torch.bool:
                # Grounding DINO passes one. Eager would add it as 0 and 1, and so hide nothing.
                args = (*args[:3], torch.where(args[3], 0, torch.finfo().min), *args[4:])
            if blind and args:
                args = (args[0] * 0, *args[1:])
            elif blind:
                kwargs["query"] = kwargs["query"] * 0
            return function(module, *args, **kwargs)

        return spy if asked == name else function

    interface.get_interface = get_interface
    try:
        yield
    finally:
        interface.get_interface = original


def _brief(error):
    error = error.__cause__ or error
    return " ".join(f"{type(error).__name__}: {error}".split())[:200]


def judge_in_a_fork(family, seconds, gigabytes):
    def child():
        memory = psutil.Process().memory_info().vms + int(gigabytes * 2**30)
        resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
        resource.setrlimit(resource.RLIMIT_CPU, (seconds, 10 * seconds))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        sender.send(judge(family, eager_has_run))

    def eager_has_run():
        resource.setrlimit(resource.RLIMIT_CPU, (10 * seconds, 10 * seconds))
        sender.send(("CRASHES", "it died, or passed a limit"))

    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(60 * seconds)
    process.kill()
    verdict = "not tried", "eager passed a limit"
    while receiver.poll():
        verdict = receiver.recv()
    return verdict


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("families", nargs="*", help="values of model_type; by default, all")
    parser.add_argument(
        "--seconds", type=int, default=4, help="of CPU time, for a family to run on eager"
    )
    parser.add_argument("--gigabytes", type=float, default=4, help="of memory, for each family")
    arguments = parser.parse_args()
    if unknown := set(arguments.families) - set(tiny.FAMILIES):
        parser.error(f"transformers has no model_type {', '.join(sorted(unknown))}")

    warnings.simplefilter("ignore")
    logging.disable()
    huggingface_hub.constants.HF_HUB_OFFLINE = True  # Some default configs name a checkpoint.
    torch.set_num_threads(1)
    judge("llama" if arguments.families else "llava")  # What it imports, no fork has to.
    gc.freeze()
    gc.disable()
    counts = collections.Counter()
    for family in arguments.families or tiny.FAMILIES:
        start = sum(os.times()[:4])
        verdict, reason = judge_in_a_fork(family, arguments.seconds, arguments.gigabytes)
        seconds = sum(os.times()[:4]) - start
        counts[verdict] += 1
        print(f"{family:36} {verdict:14} {seconds:4.1f} s  {reason}", flush=True)
    print(f"\ntransformers {transformers.__version__}, torch {torch.__version__}")
    for verdict, meaning in VERDICTS.items():
        print(f"{counts[verdict]:4} {verdict}: {meaning}")
    return 1 if counts["WRONG"] or counts["CRASHES"] else 0


if __name__ == "__main__":
    sys.exit(main())
