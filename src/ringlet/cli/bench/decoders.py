"""A Llama with random weights, in eager mode: `attn_implementation="ringlet"` beside `"sdpa"`."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ... import use_backend
from .wall_time import race

OURS, STOCK = "Ringlet", "sdpa"


class Decoder(NamedTuple):
    config: dict[str, Any]
    training_tokens: int
    prompt_tokens: int
    new_tokens: int


def _llama(width: int, layers: int, heads: int, vocabulary: int) -> dict[str, Any]:
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "vocab_size": vocabulary}
    attention = {"num_attention_heads": heads, "num_key_value_heads": heads // 4}
    return sizes | attention | {"num_hidden_layers": layers, "tie_word_embeddings": True}


DECODERS = {
    "llama-1b": Decoder(_llama(2048, 16, 32, 128256), 2048, 1024, 32),  # as Llama 3.2 1B
    "llama-tiny": Decoder(_llama(64, 1, 4, 50), 16, 8, 2),
}


def measure_decoder(
    name: str,
    device: torch.device,
    dtype: torch.dtype,
    layers: int | None,
    backend: str,
    rounds: int,
) -> Iterator[dict[str, Any]]:
    """The title and results of a training step, and then of `generate`. All share one model."""
    import transformers

    config, training_tokens, prompt_tokens, new_tokens = DECODERS[name]
    config = config | ({"num_hidden_layers": layers} if layers else {})
    torch.manual_seed(0)
    with device:
        settings = transformers.LlamaConfig(**config, max_position_embeddings=training_tokens)
        model = transformers.AutoModelForCausalLM.from_config(settings, dtype=dtype)
        ids = torch.randint(settings.vocab_size, (1, training_tokens))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0, fused=True)

    def train() -> Tensor:
        loss = model.train()(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    def generate() -> Tensor:
        lengths = {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens}
        results = {"output_logits": True, "return_dict_in_generate": True}
        prompt = ids[:, :prompt_tokens]
        mask = torch.ones_like(prompt)
        given = {"attention_mask": mask, "do_sample": False, "pad_token_id": 0}
        return model.eval().generate(prompt, **given, **lengths, **results).logits[0]

    settings_of: dict[str, tuple[str, Callable[[], Any]]] = {
        STOCK: ("sdpa", contextlib.nullcontext)
    }
    if device.type == "cuda":  # torch may prefer cuDNN, which builds a plan for each new length.
        flash = functools.partial(sdpa_kernel, SDPBackend.FLASH_ATTENTION)
        settings_of[f"{STOCK}, flash"] = "sdpa", flash
    settings_of[OURS] = "ringlet", functools.partial(use_backend, backend)

    def run_as(contender: str, job: Callable[[], Tensor]) -> Tensor:
        model.config._attn_implementation, setting = settings_of[contender]
        with setting():
            return job()

    for title, job in [
        (f"a training step on {training_tokens} tokens", train),
        (f"generating {new_tokens} tokens after {prompt_tokens}", generate),
    ]:
        steps: dict[str, Any] = {x: functools.partial(run_as, x, job) for x in settings_of}
        outputs = {x: step().double() for x, step in steps.items()}
        seconds = race(steps, device, rounds)
        results = [
            {
                "name": x,
                "ms": 1e3 * seconds[x],
                "over_ringlet": seconds[x] / seconds[OURS],
                "difference": ((outputs[x] - outputs[STOCK]).norm() / outputs[STOCK].norm()).item(),
            }
            for x in steps
        ]
        yield {"name": f"{name}, {title}", "results": results}
