"""Every method in PEFT's registry, and LoRA's variants, on a tiny Llama on 2 ranks.

    python -m tests.sweeps.peft_methods [METHOD ...]

Each runs in a ring and with Ulysses, in eval and in training mode, with adapter weights that aren't
zero. Its logits, loss and gradients are compared with one process's. The script prints a verdict
for each method, and then the counts. It fails unless each that is installed matches or is refused.
"""

import collections
import dataclasses
import sys
import tempfile
import warnings

import peft
import torch
import torch.distributed as dist
import transformers

import ringlet
from ringlet import ContextParallelConfig as Config
from tests.support.oracle import relative_error
from tests.support.processes import Ranks

# From best to worst. A method's verdict is the worst of its runs.
VERDICTS = [
    "matches",
    "matches unsharded",
    "refused",
    "not installed",
    "NOT TRIED",
    "CRASHES",
    "WRONG",
]
TOKENS, TOLERANCE = 13, 1e-4  # relative, in float32

_PROMPT = {"num_virtual_tokens": 4}
# What a tiny model needs. Dropout that acts on weights is on, as it has to match too.
_OPTIONS = {
    "adalora": {"total_step": 10},
    "adamss": {"r": 8, "num_subspaces": 2},
    "adaption_prompt": {"adapter_len": 3, "adapter_layers": 2, "target_modules": "self_attn"},
    "boft": {"boft_dropout": 0.3},
    "c3a": {"block_size": 8},
    "cartridge": _PROMPT,
    "cpt": {"cpt_token_ids": [3, 4, 5, 6], "cpt_tokens_type_mask": [1, 2, 3, 4]},
    "fourierft": {"n_frequency": 50, "scaling": 10.0},
    "gralora": {"r": 4},
    "ia3": {"feedforward_modules": ["down_proj"]},
    "ln_tuning": {"target_modules": ["input_layernorm"]},
    "loha": {"rank_dropout": 0.3, "module_dropout": 0.3},
    "lokr": {"rank_dropout": 0.3, "module_dropout": 0.3},
    "miss": {"r": 4},
    "multitask_prompt_tuning": _PROMPT | {"num_tasks": 2},
    "oft": {"oft_block_size": 8, "module_dropout": 0.3},
    "p_tuning": _PROMPT | {"encoder_hidden_size": 8},
    "poly": {"n_tasks": 2},
    "prefix_tuning": _PROMPT,
    "prompt_tuning": _PROMPT,
    "psoft": {"r": 4, "psoft_alpha": 4},
    "randlora": {"r": 4, "randlora_alpha": 4},
    "road": {"group_size": 8},
    "shadow": {"target_modules": None},
    "shira": {"r": 2},
    "supertuning": {"sparsity": 0.5},
    "trainable_tokens": {"target_modules": ["embed_tokens"], "token_indices": list(range(3, 30))},
    "vblora": {"vector_length": 8, "num_vectors": 8},
    "waveft": {"n_frequency": 50},
}
_VARIANTS = {
    "lora+activated": lambda: {"alora_invocation_tokens": _ids()[0, 4:6].tolist()},
    "lora+block_diagonal": lambda: {
        "use_bdlora": peft.BdLoraConfig(["q_proj", "v_proj"], ["down_proj"], nblocks=2)
    },
    "lora+dora": lambda: {"use_dora": True},
    "lora+embedding_and_head": lambda: {"target_modules": ["embed_tokens", "lm_head"]},
    "lora+kasa": lambda: {"kasa_config": peft.KasaConfig()},
    "lora+mica": lambda: {"init_lora_weights": "mica"},
    "lora+modules_to_save": lambda: {"modules_to_save": ["norm", "lm_head"]},
    "lora+monteclora": lambda: {"monteclora_config": peft.MontecloraConfig()},
    "lora+parameters": lambda: {"target_modules": [], "target_parameters": ["up_proj.weight"]},
    "lora+velora": lambda: {"velora_config": peft.VeloraConfig()},
}
_CONFIGS = {kind.value.lower(): x for kind, x in peft.PEFT_TYPE_TO_CONFIG_MAPPING.items()}
METHODS = sorted([*_CONFIGS, *_VARIANTS, "lora+arrow"])


def _ids():
    return torch.randint(3, 50, (2, TOKENS), generator=torch.Generator().manual_seed(1))


def _llama():
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, **heads, initializer_range=0.15, use_cache=False)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")


def _disturbed(model):
    with torch.no_grad():
        for x in model.parameters():
            x += 0.1 * torch.randn(x.shape) * x.requires_grad
    return model


def adapted(method):
    if method in ("xlora", "lora+arrow"):
        return _mixture_of_loras(method)
    kind = _CONFIGS[method.partition("+")[0]]
    options = {"task_type": "CAUSAL_LM"}
    if "target_modules" in {field.name for field in dataclasses.fields(kind)}:
        options["target_modules"] = ["q_proj", "v_proj", "down_proj"]
    options |= _VARIANTS[method]() if "+" in method else _OPTIONS.get(method, {})
    return _disturbed(peft.get_peft_model(_llama(), kind(**options)))


def _mixture_of_loras(method):
    with tempfile.TemporaryDirectory() as folder:
        experts, model = {x: f"{folder}/{x}" for x in "01"}, adapted("lora")
        for path in experts.values():
            _disturbed(model).save_pretrained(path)
        if method == "xlora":
            options = {"hidden_size": 32, "adapters": experts, "task_type": "CAUSAL_LM"}
            return _disturbed(peft.get_peft_model(_llama(), peft.XLoraConfig(**options)))
        model = peft.create_arrow_model(_llama(), [*experts.values()], peft.ArrowConfig(top_k=2))
        return model.requires_grad_()


def _step(model, method, training):
    given = {"input_ids": _ids()}
    if method in ("poly", "multitask_prompt_tuning"):
        given["task_ids"] = torch.arange(2)
    model.train(training).zero_grad()
    torch.manual_seed(2)
    with torch.no_grad():
        logits = model(**given, **{"labels": _ids()} if method == "cpt" else {}).logits
    loss = model(**given, labels=_ids()).loss
    loss.backward()
    trained = [x for x in model.parameters() if x.requires_grad]
    gradients = [torch.zeros_like(x) if x.grad is None else x.grad for x in trained]
    return logits, loss.detach(), torch.cat([x.flatten() for x in gradients]), torch.rand(4)


def _judge_run(method, config, training):
    try:
        expected = _step(adapted(method), method, training)
        assert relative_error(expected[0][:, -TOKENS:], _llama()(_ids()).logits) > 100 * TOLERANCE
        assert expected[2].any()
    except ImportError as error:
        return "not installed", str(error)
    except Exception as error:
        return "NOT TRIED", repr(error)
    model, lengths = adapted(method), set()
    try:
        ringlet.enable_parallelism(model, config)
        layer = next(x for x in model.modules() if type(x).__name__ == "LlamaMLP")
        layer.register_forward_pre_hook(lambda _, args: lengths.add(args[0].shape[1]))
        results = _step(model, method, training)
    except ringlet.UnsupportedError as error:
        return "refused", str(error)
    except Exception as error:
        return "CRASHES", repr(error)
    dist.all_reduce(results[2].div_(dist.get_world_size()))
    errors = [float(relative_error(*pair)) for pair in zip(results, expected, strict=True)]
    if not all(error < TOLERANCE for error in errors):
        return "WRONG", f"logits, loss, gradients and the next random numbers are off by {errors}"
    return "matches" if max(lengths) < TOKENS else "matches unsharded", ""


def judge(method):
    """Call it on both ranks. A verdict and its reason."""
    runs = [(config, mode) for config in (Config(2, 1), Config(1, 2)) for mode in (False, True)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return _worst([_judge_run(method, *run) for run in runs])


def _worst(verdicts):
    return max(verdicts, key=lambda verdict: VERDICTS.index(verdict[0]))


def main():
    from tests.sweeps.peft_methods import judge  # The ranks find it by this module's name.

    ranks, counts = Ranks(2), collections.Counter()
    try:
        for method in sys.argv[1:] or METHODS:
            verdict, reason = _worst(ranks.run(judge, method))
            counts[verdict] += 1
            print(f"{method:26}{verdict:20}{reason}".rstrip(), flush=True)
    finally:
        ranks.close()
    print(f"PEFT {peft.__version__}:", ", ".join(f"{counts[x]} {x}" for x in VERDICTS))
    return any(counts[verdict] for verdict in VERDICTS if verdict.isupper())


if __name__ == "__main__":
    sys.exit(main())
