"""Tiny decoders of transformers, and input for them."""

import pytest
import torch
import transformers

_SHAPE = {"vocab_size": 50, "hidden_size": 48, "intermediate_size": 32, "num_hidden_layers": 2}
_HEADS = {"num_attention_heads": 6, "num_key_value_heads": 3, "head_dim": 16, "pad_token_id": 0}
_ALTERNATING = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.5}
_DYNAMIC = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
FAMILIES = {
    "llama": {"num_attention_heads": 4, "num_key_value_heads": 2},
    "qwen2": {**_ALTERNATING, "use_sliding_window": True},
    "qwen3": {"rope_parameters": _DYNAMIC, "max_position_embeddings": 16},
    "qwen3_moe": {**_EXPERTS, "num_experts": 3, "moe_intermediate_size": 16},
    "mistral": {"sliding_window": 5},
    "mixtral": {**_EXPERTS, "num_local_experts": 3, "sliding_window": 5},
    "gemma": {},
    "gemma2": {**_ALTERNATING, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 16},
    "gemma3_text": {**_ALTERNATING, "query_pre_attn_scalar": 16},
    "gpt_oss": {**_ALTERNATING, **_EXPERTS, "num_local_experts": 3},
}


def decoder(family, attention="eager", head=transformers.AutoModelForCausalLM):
    settings = _SHAPE | _HEADS | FAMILIES[family] | {"initializer_range": 0.15}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **settings)
    return head.from_config(config, attn_implementation=attention).eval()


def require(family, kind):
    if (family, kind) != ("gpt_oss", "packed"):
        return
    given = {"position_ids": torch.tensor([[0, 0]]), "use_cache": False}
    model = decoder(family)
    first, second = (model(torch.tensor([[n, 5]]), **given).logits[0, 1] for n in (3, 4))
    if not first.allclose(second, atol=1e-5):
        pytest.skip("this version's own mask ignores GPT-OSS's documents")


def batch(kind, length=23):
    """Without labels. `real` marks the tokens that aren't padding."""
    ids = torch.randint(3, 50, (2, length), generator=torch.Generator().manual_seed(1))
    real = torch.ones_like(ids, dtype=torch.bool)
    given = {"input_ids": ids, "use_cache": False}
    if kind == "padded":
        real[0, :7] = real[1, -9:] = False
        given["attention_mask"] = real.long()
    elif kind == "packed":
        rows = [(9, 1, length - 10), (3, length - 3)]
        given["position_ids"] = torch.stack([torch.cat([*map(torch.arange, r)]) for r in rows])
    return given, real


def step(model, given, real):
    """The real tokens' logits, the loss, and the gradient."""
    with torch.no_grad():
        logits = model(**given).logits[real]
    labels = given["input_ids"].where(real & real.roll(1, 1), -100)
    model.zero_grad()
    loss = model(**given, labels=labels).loss
    loss.backward()
    gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters()]
    return logits, loss.detach(), torch.cat([x.flatten() for x in gradients])
