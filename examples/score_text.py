"""The perplexity of a long text file under a language model, with each window shared by N ranks.

torchrun --nproc-per-node N examples/score_text.py FILE
"""

import argparse
import math
import os
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

import ringlet

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", type=Path)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--window", type=int, help="in tokens; by default, the model's context")
args = parser.parse_args()

device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group(dist.get_default_backend_for_device(device))

model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).to(device)
ringlet.enable_parallelism(model, ringlet.ContextParallelConfig(ring_degree=dist.get_world_size()))
tokenizer = AutoTokenizer.from_pretrained(args.model)
ids = tokenizer(args.file.read_text("utf-8"), return_tensors="pt", verbose=False).input_ids

window, total = args.window or model.config.max_position_embeddings, 0.0
predicted = ids.shape[1] - 1
for start in range(0, predicted, window - 1):  # A window's first token is the last one's last.
    part = ids[:, start : start + window].to(device)
    with torch.no_grad():  # With labels, each rank computes only its own tokens' logits.
        total += model(part, labels=part).loss.item() * (part.shape[1] - 1)
if dist.get_rank() == 0:
    print(f"{ids.shape[1]} tokens, perplexity {math.exp(total / predicted):.3f}")
dist.destroy_process_group()
