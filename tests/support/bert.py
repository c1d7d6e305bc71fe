"""Q, K and V from pretrained BERT, reading the prose of Python's manual."""

from pydoc_data.topics import topics

import torch


def activations(folder):
    """bf16 [3, layers, 512 tokens, 12 heads, 64], of every second layer. `folder` caches them."""
    file = folder / "activations.pt"
    if not file.exists():
        from transformers import AutoModel, AutoTokenizer

        name, found = "google-bert/bert-base-uncased", []
        model = AutoModel.from_pretrained(name)
        for layer in model.encoder.layer[1::2]:
            own = layer.attention.self
            for projection in (own.query, own.key, own.value):
                projection.register_forward_hook(lambda _, __, out: found.append(out))
        text = AutoTokenizer.from_pretrained(name)(topics["objects"], truncation=True)
        with torch.no_grad():
            model(torch.tensor([text["input_ids"]]))
        torch.save(torch.cat(found).view(-1, 3, 512, 12, 64).transpose(0, 1).bfloat16(), file)
    return torch.load(file)
