"""Every language model of transformers, tiny, on a ring of two: it equals eager, or is refused.

    python -m tests.sweeps.transformers_parallel [FAMILY ...]

It prints a verdict for each family, and then the counts. It fails if any is wrong or crashes.
"""

import collections
import sys
import warnings

import huggingface_hub.constants
import torch
import torch.distributed as dist
import transformers
from transformers.models.auto import modeling_auto

import ringlet
from tests.support import oracle
from tests.support.processes import Ranks
from tests.support.watching import watching_attention
from tests.sweeps import tiny_transformers as tiny

KINDS = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
KINDS = KINDS | modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES  # An encoder is tried as one.
TOLERANCE = 2e-4  # relative, in float32
_TOKENS = 23


def batches(model):
    """Each with its real tokens."""
    words = min(model.get_input_embeddings().num_embeddings, 50)
    ids = torch.randint(3, words, (2, _TOKENS), generator=torch.Generator().manual_seed(1))
    real, positions = torch.ones_like(ids, dtype=torch.bool), torch.arange(_TOKENS) % 14
    padded = real.clone()
    padded[0, :7] = padded[1, -9:] = False
    yield {"input_ids": ids}, real
    pad = getattr(model.config.get_text_config(), "pad_token_id", None)
    with_pads = ids.where(padded, pad) if pad in range(words) else ids
    yield {"input_ids": with_pads, "attention_mask": padded.long()}, padded
    yield {"input_ids": ids, "position_ids": positions.expand(2, -1)}, real


def results_of(model, is_parallel):
    """The logits, the loss and the gradient for each batch"""
    results = []
    for given, real in batches(model):
        given["use_cache"] = False
        with torch.no_grad():
            results.append(model(**given).logits[real])
        model.zero_grad()
        loss = model(**given, labels=given["input_ids"].where(real & real.roll(1, 1), -100)).loss
        loss.backward()
        gradient = [torch.zeros_like(x) if x.grad is None else x.grad for x in model.parameters()]
        gradient = torch.cat([x.flatten() for x in gradient])
        if is_parallel:
            dist.all_reduce(gradient := gradient / dist.get_world_size())
        results += [loss.detach(), gradient]
    return results


@torch.no_grad()
def generated(model):
    *_, (given, _), _ = batches(model)
    given = {name: x[:1] for name, x in given.items()}
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "use_cache": True}
    output = model.generate(**given, **options, return_dict_in_generate=True, output_logits=True)
    return torch.stack(output.logits)


def with_short_window(config):
    text = config.get_text_config()
    for name in ("sliding_window", "local_attention"):
        if type(vars(text).get(name)) is int and getattr(text, name) > 6:
            setattr(text, name, 6)
    return config


def judge(family):
    """On a rank: a verdict and its reason."""
    huggingface_hub.constants.HF_HUB_OFFLINE = True  # Some default configs name a checkpoint.
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    failure = "it has no tiny config"
    try:
        makers = list(tiny.tiny_configs(family, kind := getattr(transformers, KINDS[family])))
    except Exception as error:
        makers, failure = [], repr(error)
    for make in makers:
        try:
            expected = results_of(
                model := tiny.build(kind, with_short_window(make()), "eager"), is_parallel=False
            )
        except Exception as error:
            failure = repr(error)
            continue
        if all(x.isfinite().all() for x in expected):
            return compare(model, expected)
    return "not tried", failure[:100]


def compare(model, expected):
    config, ring = ringlet.ParallelConfig, ringlet.ContextParallelConfig(2)
    try:
        ringlet.enable_parallelism(model, ring)
    except ringlet.UnsupportedError as error:
        return "refused", str(error).partition(": ")[2][:150] or str(error)[:150]
    try:
        with watching_attention() as plans:
            found = results_of(model, is_parallel=True)
        assert any(plan.mesh.size > 1 for plan in plans)
        has_head, has_cache = model._ringlet_parallelism.head is not None, True
        ringlet.disable_parallelism(model)
        try:
            ringlet.enable_parallelism(model, config(ring, shard_kv_cache=True))
        except ringlet.UnsupportedError:
            has_cache = False
        if has_cache:
            found.append(generated(model))
            ringlet.disable_parallelism(model)
            expected.append(generated(model))
    except Exception as error:
        raise AssertionError("It was accepted.") from error
    error = max(oracle.relative_error(a, b.double()) for a, b in zip(found, expected, strict=True))
    reason = f"{error:.0e}" + ", whole logits" * (not has_head) + ", whole cache" * (not has_cache)
    if error > TOLERANCE:  # Some tiny models magnify rounding. Eager's own error shows that.
        ringlet.disable_parallelism(model)
        exact = results_of(model.double(), is_parallel=False)
        own = max(map(oracle.relative_error, expected, exact))
        if max(map(oracle.relative_error, found, exact)) > 2 * own or has_cache:
            return "WRONG", reason
    return "matches", reason


def main(families):
    counts, ranks = collections.Counter(), Ranks(2, timeout=30)
    for family in families or sorted(KINDS):
        try:
            verdict, reason = ranks.run(judge, family)[0]
        except AssertionError as error:
            verdict, reason = "CRASHES", str(error).split("\n\nThe above")[0][-300:]
            ranks = Ranks(2, timeout=30)
        counts[verdict] += 1
        print(f"{family:32} {verdict:10} {reason}", flush=True)
    ranks.close()
    print(dict(counts))
    return counts["WRONG"] + counts["CRASHES"]


if __name__ == "__main__":
    sys.exit(bool(main(sys.argv[1:])))
