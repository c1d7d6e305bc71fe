"""FLUX on N GPUs.

torchrun --nproc-per-node N examples/flux.py
"""

import argparse
import os

import torch
import torch.distributed as dist
from diffusers import DiffusionPipeline

import ringlet

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="black-forest-labs/FLUX.1-dev")
parser.add_argument("--size", type=int, default=1024)
parser.add_argument("--steps", type=int, default=28)
args = parser.parse_args()

device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group(dist.get_default_backend_for_device(device))

pipeline = DiffusionPipeline.from_pretrained(args.model, torch_dtype=dtype).to(device)
context = ringlet.ContextParallelConfig(ulysses_degree=dist.get_world_size())
config = ringlet.ParallelConfig(context, parallel_vae=True)
ringlet.enable_parallelism(pipeline, config)

[image] = pipeline(
    "A lighthouse at dusk",
    height=args.size,
    width=args.size,
    num_inference_steps=args.steps,
    generator=torch.Generator().manual_seed(0),  # Every rank must start from the same noise.
).images
if dist.get_rank() == 0:
    image.save("flux.png")
dist.destroy_process_group()
