"""Save Q, K and V of a pretrained model reading the prose of Python's manual, for `ringlet bench`.

python -m benchmarks.activations bert|smollm2 FILE.pt
"""

import sys
from pydoc_data.topics import topics
from typing import Any

import torch

# The model, its tokens, and one in how many of its layers is kept.
MODELS = {
    "bert": ("google-bert/bert-base-uncased", 512, 2),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", 1024, 3),
}


def capture(name: str) -> dict[str, Any]:
    """bf16 q, k and v as [layers, tokens, heads, size], and whether the model is causal."""
    from transformers import AttentionInterface, AutoModel, AutoTokenizer
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    (hub_id, tokens, stride), layers = MODELS[name], []

    def record(module: Any, *arguments: Any, **options: Any) -> Any:
        layers.append((*arguments[:3], module.is_causal))
        return sdpa_attention_forward(module, *arguments, **options)

    AttentionInterface.register("record", record)
    model = AutoModel.from_pretrained(hub_id, attn_implementation="record", dtype=torch.float32)
    text = AutoTokenizer.from_pretrained(hub_id)(topics["objects"] + topics["types"])["input_ids"]
    with torch.no_grad():
        model(torch.tensor([text[:tokens]]))
    *qkv, causal = zip(*layers[stride - 1 :: stride], strict=True)
    q, k, v = (torch.cat(x).transpose(1, 2).bfloat16().contiguous() for x in qkv)
    return {"q": q, "k": k, "v": v, "causal": causal[0]}


if __name__ == "__main__":
    torch.save(capture(sys.argv[1]), sys.argv[2])
