"""Save Q, K and V of a pretrained model, for `ringlet bench` and `benchmarks.sparse_quality`.

python -m benchmarks.activations bert|smollm2|smollm2-long FILE.pt   # reading Python's manual
python -m benchmarks.activations dinov2 FILE.pt PICTURE
python -m benchmarks.activations whisper FILE.pt SPEECH.wav ...      # 16 kHz, 16 bits, mono
"""

import sys
import wave
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from transformers.integrations.sdpa_attention import sdpa_attention_forward

_SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The model, its tokens, and one in how many of its layers is kept.
MODELS = {
    "bert": ("google-bert/bert-base-uncased", 512, 2),
    "smollm2": (_SMOLLM2, 1024, 3),
    "smollm2-long": (_SMOLLM2, 8192, 5),
    "dinov2": ("facebook/dinov2-small", 8193, 2),
    "whisper": ("openai/whisper-small", 1500, 2),
}
PATCHES = 64, 128  # of DINOv2's picture, down and across. A class token comes before them.


def _read(model: Any, name: str, files: tuple[str, ...]) -> None:
    hub_id, tokens, _ = MODELS[name]
    if name == "dinov2":
        size = [model.config.patch_size * n for n in reversed(PATCHES)]
        pixels = torch.tensor(np.array(Image.open(files[0]).convert("RGB").resize(size))) / 255
        pixels = (pixels - pixels.mean((0, 1))) / pixels.std((0, 1))
        model(pixels.permute(2, 0, 1)[None])
    elif name == "whisper":
        sound = np.frombuffer(b"".join(map(_samples, files)), np.int16) / 2**15
        features = transformers.AutoFeatureExtractor.from_pretrained(hub_id)
        model.encoder(features(sound, sampling_rate=16000, return_tensors="pt").input_features)
    else:
        text = "".join(topics[x] for x in ("objects", "types", "specialnames"))
        ids = transformers.AutoTokenizer.from_pretrained(hub_id)(text)["input_ids"]
        model(torch.tensor([ids[:tokens]]))


def _samples(file: str) -> bytes:
    with wave.open(file) as sound:
        return sound.readframes(sound.getnframes())


def capture(name: str, *files: str) -> dict[str, Any]:
    """bf16 q, k and v as [layers, tokens, heads, size], and whether the model is causal."""
    (hub_id, _, stride), layers = MODELS[name], []

    def record(module: Any, q: Any, k: Any, v: Any, *arguments: Any, **options: Any) -> Any:
        usual = q.shape[3] ** -0.5  # Whisper scales its queries itself.
        layers.append((q * (options.get("scaling", usual) / usual), k, v, module.is_causal))
        return sdpa_attention_forward(module, q, k, v, *arguments, **options)

    transformers.AttentionInterface.register("record", record)
    settings = {"attn_implementation": "record", "dtype": torch.float32}
    with torch.no_grad():
        _read(transformers.AutoModel.from_pretrained(hub_id, **settings), name, files)
    *qkv, causal = zip(*layers[stride - 1 :: stride], strict=True)
    q, k, v = (torch.cat(x).transpose(1, 2).bfloat16().contiguous() for x in qkv)
    return {"q": q, "k": k, "v": v, "causal": causal[0]}


if __name__ == "__main__":
    torch.save(capture(sys.argv[1], *sys.argv[3:]), sys.argv[2])
