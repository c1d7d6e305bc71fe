"""Short runs of the stock trainers, on the ranks of a pool."""

import contextlib
import gc
import os
import random
import warnings
from dataclasses import dataclass, field
from unittest import mock

import torch
import torch.distributed as dist
import transformers

import ringlet
from tests.support.decoders import decoder

_TIMES = ("runtime", "per_second", "preparation_time")
ARGUMENTS = {
    "per_device_train_batch_size": 2,
    "per_device_eval_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "max_steps": 4,
    "optim": "sgd",  # Adam would hide a gradient's scale.
    "learning_rate": 0.1,
    "max_grad_norm": 100.0,
    "logging_steps": 1,
    "save_strategy": "no",
    "include_num_input_tokens_seen": "non_padding",
    "bf16": False,
    "disable_tqdm": True,
    "report_to": "none",
    "dataloader_pin_memory": False,
}


def tokenizer():
    """Its words are <0> to <49>."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({f"<{n}>": n for n in range(50)}, unk_token="<2>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<0>", eos_token="<1>"
    )


def words(rng, least, most):
    return "".join(f" <{rng.randrange(3, 50)}>" for _ in range(rng.randint(least, most)))


def rows_for(kind, count):
    """Some texts are too short to share, and a long prompt leaves some ranks no label."""
    rng = random.Random(count)
    if kind == "preferences":
        lengths = {"prompt": (9, 20), "chosen": (1, 6), "rejected": (2, 9)}
    elif kind == "completions":
        lengths = {"prompt": (12, 20), "completion": (1, 4)}
    else:
        lengths = {"text": (16, 16) if kind == "even" else (3, 24)}
    rows = [{name: words(rng, *span) for name, span in lengths.items()} for _ in range(count)]
    return [tokenizer()(x["text"]).data for x in rows] if kind in ("ids", "even") else rows


@dataclass
class Run:
    trainer: str = "Trainer"  # or TRL's
    data: str = "ids"
    arguments: dict = field(default_factory=dict)
    family: str = "llama"
    has_lora: bool = False
    is_iterable: bool = False
    has_metrics: bool = False
    has_fsdp: bool = False
    own_class: type | None = None

    def model(self):
        return decoder(self.family, "sdpa" if self.family != "gpt_oss" else "eager")

    def processor(self):
        return tokenizer()

    def rows(self, count):
        return rows_for(self.data, count)

    def build(self, folder, **changes):
        import datasets
        import peft

        gc.collect()
        gc.freeze()  # accelerate collects several times in a run, and would visit all of TRL.
        train, held_out = (datasets.Dataset.from_list(self.rows(n)) for n in (13, 5))
        if self.is_iterable:
            train, held_out = train.to_iterable_dataset(), held_out.to_iterable_dataset()
        arguments = ARGUMENTS | {"output_dir": folder, "use_cpu": dist.get_backend() == "gloo"}
        arguments |= self.arguments | changes
        given = {"train_dataset": train, "eval_dataset": held_out}
        given |= {"processing_class": self.processor()}
        given |= {"compute_metrics": metrics} if self.has_metrics else {}
        model, lora = self.model(), None
        if self.has_lora:
            lora = peft.LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM")
        if self.trainer == "Trainer":
            collate = transformers.DataCollatorForLanguageModeling(self.processor(), mlm=False)
            model = peft.get_peft_model(model, lora) if lora else model
            args = transformers.TrainingArguments(**arguments)
            trainer = (self.own_class or transformers.Trainer)(model, args, collate, **given)
        else:
            import trl

            if self.trainer == "DPOTrainer" and not lora:
                given["ref_model"] = self.model()
            args = getattr(trl, self.trainer.replace("Trainer", "Config"))(**arguments)
            trainer = getattr(trl, self.trainer)(model, args=args, peft_config=lora, **given)
        trainer.remove_callback(transformers.PrinterCallback)
        return with_fsdp(trainer) if self.has_fsdp else trainer

    def __call__(self, folder, config=None, resume=None, **changes):
        """What was logged, the final weights, and the most tokens that one head saw in training."""
        with as_under_torchrun():
            trainer = self.build(folder, **changes)
            if config:
                ringlet.enable_parallelism(trainer, config)
            with noting_logits(trainer.model) as tokens:
                trainer.train(resume)
            trainer.evaluate()
            weights = [x.detach() for x in trainer.model.parameters() if x.requires_grad]
            weights = [x.full_tensor() if hasattr(x, "full_tensor") else x for x in weights]
        logs = [
            {name: x for name, x in log.items() if not name.endswith(_TIMES)}
            for log in trainer.state.log_history
        ]
        return logs, torch.cat([x.flatten().cpu() for x in weights]), max(tokens)


def metrics(prediction):
    logits, labels = prediction.predictions, prediction.label_ids
    logits = logits[0] if isinstance(logits, tuple) else logits
    chosen = logits[: len(labels)][labels > 0]  # DPO's has no label for padding but 0.
    return {"rows": len(labels), "first_logit": chosen[:, 0].mean(), "last_row": labels[-1, 0]}


def with_fsdp(trainer):
    """accelerate turns FSDP on only for accelerators, though torch's runs on CPUs too."""
    import accelerate

    state = trainer.accelerator.state
    state.fsdp_plugin = accelerate.FullyShardedDataParallelPlugin(
        fsdp_version=2,
        auto_wrap_policy="transformer_based_wrap",
        state_dict_type="SHARDED_STATE_DICT",
    )
    state.distributed_type, trainer.is_fsdp_enabled = accelerate.DistributedType.FSDP, True
    return trainer


@contextlib.contextmanager
def noting_logits(model):
    """A list that gains the length of each result of the decoder, from which logits are made."""
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    tokens, decoder = [], inner.base_model

    def call(*args, **kwargs):
        output = type(decoder)._call_impl(decoder, *args, **kwargs)
        tokens.append(output[0].shape[1] * inner.training)
        return output

    with mock.patch.object(decoder, "_call_impl", call):  # A hook would itself be a guarded one.
        yield tokens


@contextlib.contextmanager
def as_under_torchrun():
    """accelerate keeps its state in the process, and reads the ranks from the environment."""
    from accelerate.state import AcceleratorState, GradientState

    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    place |= {"MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1", "CI": "1"}  # CI: no telemetry
    if dist.get_backend() != "gloo":
        place["LOCAL_RANK"] = "0"
    with mock.patch.dict(os.environ, place), warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        try:
            yield
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
            GradientState._reset_state()


def assert_same_run(found, expected, within=1e-4):
    (logs, weights, _), (expected_logs, expected_weights, _) = found, expected
    assert len(logs) == len(expected_logs)
    for log, expected_log in zip(logs, expected_logs, strict=True):
        torch.testing.assert_close(
            log, expected_log, rtol=within, atol=within / 10, check_dtype=False
        )
    torch.testing.assert_close(weights, expected_weights, rtol=0, atol=within)
