"""A parallel trainer's run equals one with a single device in each group's place."""

import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers

import ringlet
from benchmarks import training as benchmark
from ringlet import ContextParallelConfig as Config
from tests.support import oracle
from tests.support.cases import GPU
from tests.support.trainers import Run, as_under_torchrun, assert_same_run
from tests.support.vision_language import picture_batch, with_vision
from tests.support.watching import watching_attention
from tests.transformers.test_more_models import tiny_modernbert
from tests.transformers.test_parallel import SMOLLM

# Python 3.10 gets an older TRL, whose DPO reads the logits, as its SFT does to smooth labels.
HAS_FUSED_HEAD = hasattr(pytest.importorskip("trl.trainer.utils"), "add_fused_lm_head")
SMOOTHING = {"label_smoothing_factor": 0.2} | ({} if HAS_FUSED_HEAD else {"loss_type": "nll"})
# That is the advice for older versions of transformers.
DISPATCHING = {"dispatch_batches": hasattr(transformers.Trainer, "get_resumed_dataloader") and None}
NO_CHECKPOINTS = {"gradient_checkpointing": False}
SAVING = {"save_strategy": "steps", "save_steps": 3}
# The run, and the size and the strategy of a group, of four ranks in all.
RUNS = {
    "metrics": (Run(has_metrics=True, arguments={"max_steps": -1, "num_train_epochs": 2}), (2, 1)),
    "smoothing": (Run(arguments={"label_smoothing_factor": 0.2}, has_lora=True), (1, 2)),
    "own_counts": (Run(arguments={"average_tokens_across_devices": False}), (1, 2)),
    "iterable": (
        Run(
            data="even",
            arguments={"accelerator_config": DISPATCHING},
            is_iterable=True,
            has_metrics=True,
        ),
        (2, 1),
    ),
    "sharded_iterable": (
        Run(is_iterable=True, arguments={"accelerator_config": {"dispatch_batches": False}}),
        (1, 2),
    ),
    "fsdp": (Run(has_fsdp=True, arguments={"gradient_checkpointing": True}), (2, 1)),
    "sft_packing": (Run("SFTTrainer", "text", {"packing": True, "max_length": 32}), (2, 1)),
    "sft_padding_free": (
        Run("SFTTrainer", "completions", {"padding_free": True, "max_length": None}, "mistral"),
        (2, 2),
    ),
    "sft_experts": (Run("SFTTrainer", "completions", NO_CHECKPOINTS, "mixtral"), (1, 2)),
    "sft_smoothing": (
        Run("SFTTrainer", "text", SMOOTHING, has_metrics=True),
        (4, 1),
    ),
    "sft_lora_fsdp": (Run("SFTTrainer", "completions", has_lora=True, has_fsdp=True), (1, 2)),
    "dpo_lora": (Run("DPOTrainer", "preferences", {"ld_alpha": 0.5}, has_lora=True), (2, 1)),
}


def groups_of(config):
    return 4 // (config.ring_degree * config.ulysses_degree)


def compare(ranks, run, config, folders, resume=(None, None), **changes):
    """It returns how many tokens one rank's head saw, over those of the reference's."""
    expected, *_ = ranks(groups_of(config)).run(run, folders[0], None, resume[0], **changes)
    results = ranks(4).run(run, folders[1], config, resume[1], **changes)
    for found in results:
        assert_same_run(found, expected)
    return max(found[2] for found in results) / expected[2]


@pytest.fixture
def folders(tmp_path):
    return [str(tmp_path / name) for name in ("alone", "in_groups")]


@pytest.mark.parametrize("name", RUNS)
def test_the_logs_and_the_weights_match_and_no_rank_has_all_logits(ranks, folders, name):
    run, degrees = RUNS[name]
    reads_logits = name in ("sft_smoothing", "dpo_lora") and not HAS_FUSED_HEAD
    assert compare(ranks, run, Config(*degrees), folders) < 0.6 or reads_logits


@pytest.mark.parametrize(
    "run",
    [
        Run(arguments={"optim": "adamw_torch", "learning_rate": 1e-3, "adam_epsilon": 1e-4}),
        Run("SFTTrainer", "completions"),
        Run("DPOTrainer", "preferences"),
    ],
    ids=lambda run: run.trainer,
)
def test_as_two_groups_and_as_one_through_a_save_and_a_resume(ranks, folders, run):
    """The last run resumes at another degree."""
    saved = [f"{folder}/checkpoint-3" for folder in folders]
    compare(ranks, run, Config(1, 2), folders, **SAVING)
    compare(ranks, run, Config(2, 1), folders, saved, max_steps=5)
    compare(ranks, run, Config(2, 2), folders, saved, max_steps=5)


@pytest.mark.parametrize("name", ["iterable", "fsdp"])
def test_resuming(ranks, folders, name):
    run, saved = RUNS[name][0], [f"{folder}/checkpoint-1" for folder in folders]
    compare(ranks, run, Config(2), folders, **SAVING | {"save_steps": 1, "max_steps": 1})
    compare(ranks, run, Config(2), folders, saved, max_steps=2)


class OnSmolLM2(Run):
    def model(self):
        torch.manual_seed(0)  # for the LoRA
        return transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)

    def processor(self):
        return transformers.AutoTokenizer.from_pretrained(SMOLLM)

    def rows(self, count):
        from pydoc_data.topics import topics

        return [{"text": text} for text in list(topics.values())[: count // 4]]


def test_pretrained_smollm2_on_real_text(ranks, folders, much_memory):
    arguments = {"max_length": 24, "max_steps": 2, "gradient_accumulation_steps": 1}
    arguments |= {"per_device_train_batch_size": 1, **NO_CHECKPOINTS}
    run = OnSmolLM2("SFTTrainer", arguments=arguments, has_lora=True)
    assert compare(ranks, run, Config(2, 2), folders) < 0.3


class WithImages(Run):
    def model(self):
        return with_vision(self.family)

    def rows(self, count):
        given, real = picture_batch(self.family, "plain")
        given["attention_mask"] = real.long()
        del given["use_cache"]
        rows = [{name: x[n % 2] for name, x in given.items()} for n in range(count)]
        return [x | {"pixel_values": x["pixel_values"] * n} for n, x in enumerate(rows)]

    def build(self, folder, **changes):
        trainer = super().build(folder, remove_unused_columns=False, **changes)
        if self.trainer == "SFTTrainer":  # Its own would want a processor of images.
            trainer.data_collator = transformers.default_data_collator
        return trainer


class Filling(Run):
    """The collator hides tokens at random."""

    def model(self):
        return tiny_modernbert(transformers.AutoModelForMaskedLM)

    def build(self, folder, **changes):
        trainer = super().build(folder, **changes)
        words = self.processor()
        words.mask_token = "<2>"
        trainer.data_collator = transformers.DataCollatorForLanguageModeling(
            words, True, False, 0.5
        )
        return trainer


@pytest.mark.parametrize(
    "run",
    [
        WithImages(family="gemma3", has_lora=True),
        WithImages("SFTTrainer", family="gemma3"),
        Filling(),
    ],
    ids=["images", "sft_images", "encoder"],
)
def test_models_that_passed_a_trial(ranks, folders, run):
    share = compare(ranks, run, Config(2), folders, max_steps=2)
    assert share < 0.6 or isinstance(run, Filling)  # An encoder's head gets all tokens.


class Reading(transformers.Trainer):
    """It reads the logits, and counts processes, as a trainer of a user's may."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        output = model(**inputs)
        labels = self.accelerator.reduce((inputs["labels"] > 0).sum())
        loss = output.loss + output.logits.square().sum() / labels / self.accelerator.num_processes
        seen = self.accelerator.gather_for_metrics([str(len(output.logits))])
        return (loss * len(seen), output) if return_outputs else loss


def warned(run, *arguments):
    with pytest.warns(UserWarning, match="Reading has a loss of your own"):
        return run(*arguments)


def test_a_users_loss_gets_the_whole_logits(ranks, folders):
    run = Run(own_class=Reading, arguments={"learning_rate": 1e-3})
    expected, _ = ranks(2).run(run, folders[0])
    for found in ranks(4).run(warned, run, folders[1], Config(2)):
        assert_same_run(found, expected)


def collate_at_random(collate, rows):
    batch = collate(rows)
    return {**batch, "input_ids": (batch["input_ids"] + torch.randint(40, ())) % 50}


def drawing_at_random(folder, workers):
    """The ranks start with different generators, as they may after resuming at another degree."""
    with as_under_torchrun():
        forking = {"dataloader_multiprocessing_context": "fork"} if workers else {}
        trainer = Run().build(folder, max_steps=2, dataloader_num_workers=workers, **forking)
        trainer.data_collator = functools.partial(collate_at_random, trainer.data_collator)
        ringlet.enable_parallelism(trainer, Config(2))
        torch.manual_seed(dist.get_rank())
        return trainer.train().training_loss, trainer.evaluate()["eval_loss"]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_collator_draws_alike_on_the_ranks_of_a_group(ranks, tmp_path, workers):
    first, second = ranks(2).run(drawing_at_random, str(tmp_path), workers)
    assert first == second


def steps_with_checkpointing(folder, **changes):
    from ringlet.execution import executor

    with as_under_torchrun(), pytest.MonkeyPatch.context() as patch:
        trainer = Run(data="even").build(
            folder, max_steps=1, gradient_checkpointing=True, **changes
        )
        ringlet.enable_parallelism(trainer, Config(1, 2))
        forwards, forward = [], executor.forward
        patch.setattr(executor, "forward", lambda *x: forwards.append(x) or forward(*x))
        return trainer.train().training_loss, len(forwards)


def test_checkpointing_does_not_repeat_attention(ranks, tmp_path):
    """There are two layers, and two batches in a step."""
    (loss, calls), _ = ranks(2).run(steps_with_checkpointing, str(tmp_path))
    reentrant = {"gradient_checkpointing_kwargs": {"use_reentrant": True}}
    (same, more), _ = ranks(2).run(steps_with_checkpointing, str(tmp_path), **reentrant)
    assert (calls, more) == (4, 8) and loss == pytest.approx(same)


def in_bf16(folder):
    return Run(data="even", arguments={"bf16": True, "max_steps": 1})(folder, Config(2))[2]


def test_mixed_precision_keeps_the_logits_sharded(ranks, tmp_path):
    assert ranks(2).run(in_bf16, str(tmp_path)) == [8, 8]


def refusals(folder):
    import trl

    def refuses(trainer, words, config=None, kind=ringlet.UnsupportedError):
        attention = trainer.model.config._attn_implementation
        with pytest.raises(kind, match=words):
            ringlet.enable_parallelism(trainer, config or Config(2))
        assert trainer.model.config._attn_implementation == attention
        assert "training_step" not in vars(trainer)

    with as_under_torchrun():
        trainer = Run().build(folder, max_steps=1)
        for kind in (transformers.Seq2SeqTrainer, trl.RewardTrainer):
            trainer.__class__ = type("Own", (kind,), {})
            refuses(trainer, f"This Own can't .* and not {kind.__name__}")
        trainer.__class__ = trl.SFTTrainer
        with mock.patch.object(trl, "__version__", "1.8.0"):
            refuses(trainer, "version is 1.8.0. Upgrade it")
        trainer.__class__ = transformers.Trainer
        refuses(trainer, "is 3 ranks, but the trainer has 2", Config(3), ValueError)
        refuses(trainer, "cfg_degree is 2", ringlet.ParallelConfig(cfg_degree=2))
        mesh = dist.init_device_mesh("cpu", (2,))
        refuses(trainer, "mesh is given", Config(2, mesh=mesh))
        for owner, name, value, words in [
            (trainer, "model_init", Run().model, "Pass model instead"),
            (trainer, "is_deepspeed_enabled", True, "DeepSpeed"),
            (trainer.args, "train_sampling_strategy", "batch_rebalance", "'group_by_length'"),
        ]:
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(owner, name, value)
                refuses(trainer, words)

        trainer.args.train_sampling_strategy = "group_by_length"
        ringlet.enable_parallelism(trainer.model, Config(2))
        with pytest.raises(ValueError, match=r"enable_parallelism\(trainer, config\)"):
            trainer.train()
        before = set(vars(trainer)), set(vars(trainer.accelerator))
        for config in (Config(1, 2), Config(2)):
            ringlet.enable_parallelism(trainer, config)
        ringlet.disable_parallelism(trainer)
        assert (set(vars(trainer)), set(vars(trainer.accelerator))) == before
        ringlet.enable_parallelism(trainer, Config(2))
        return trainer.train().training_loss


def test_what_cannot_be_served_is_refused_by_name_and_the_advice_works(ranks, tmp_path):
    first, second = ranks(2).run(refusals, str(tmp_path))
    assert first == second > 0


def on_hopper(folder, config):
    run = Run("SFTTrainer", "text", {"packing": True, "max_length": 32, "bf16": True})
    with (
        ringlet.use_backend("hopper") if config else torch.enable_grad(),
        watching_attention() as x,
    ):
        return *run(folder, config), {plan.backend.name for plan in x}


@GPU
@pytest.mark.parametrize("config", [Config(2), Config(1, 2)], ids=str)
def test_sft_on_hopper_over_nccl(ranks, folders, config):
    [(expected_logs, expected, *_)] = ranks(1, "cuda").run(on_hopper, folders[0], None)
    start = torch.cat([x.detach().flatten() for x in Run().model().parameters()])
    for logs, weights, _, backends in ranks(2, "cuda").run(on_hopper, folders[1], config):
        assert backends == {"hopper"}
        losses = [[x["loss"] for x in each[:4]] for each in (logs, expected_logs)]
        assert losses[0] == pytest.approx(losses[1], rel=0.02)  # Both runs round to bf16.
        assert oracle.relative_error(weights - start, (expected - start).double()) < 0.05


def test_the_benchmark_runs_on_the_fake_process_group(capsys, monkeypatch):
    small = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 8, "vocab_size": 64}
    monkeypatch.setattr(benchmark, "LLAMA", benchmark.LLAMA | small)
    benchmark.main(["--tokens=64", "--layers=2", "--ranks=4", "--rounds=1"])
    names = [line[:34].strip() for line in capsys.readouterr().out.splitlines()[1:]]
    assert names[:3] == ["Ringlet, one device", "sdpa", "Ringlet, ring 1 x Ulysses 4"]
