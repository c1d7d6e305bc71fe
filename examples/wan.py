"""Wan video on N GPUs. Wan 2.2's two transformers are both shared.

torchrun --nproc-per-node N examples/wan.py
"""

import argparse
import os

import torch
import torch.distributed as dist
from diffusers import DiffusionPipeline
from diffusers.utils import export_to_video

import ringlet

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="Wan-AI/Wan2.1-T2V-1.3B-Diffusers")
parser.add_argument(
    "--shape", type=int, nargs=3, default=(81, 480, 832), help="frames, height, width"
)
parser.add_argument("--steps", type=int, default=50)
args = parser.parse_args()

device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group(dist.get_default_backend_for_device(device))

dtypes = {"default": dtype, "vae": torch.float32}
pipeline = DiffusionPipeline.from_pretrained(args.model, torch_dtype=dtypes)
frames, height, width = args.shape
config = ringlet.ParallelConfig.auto(pipeline, num_frames=frames, height=height, width=width)
ringlet.enable_parallelism(pipeline, config)
pipeline.to(device)  # If the weights had to be sharded, only this rank's share moves.

[video] = pipeline(
    "A cat walks along a garden wall",
    num_frames=frames,
    height=height,
    width=width,
    num_inference_steps=args.steps,
    generator=torch.Generator().manual_seed(0),  # Every rank must start from the same noise.
).frames
if dist.get_rank() == 0:
    export_to_video(video, "wan.mp4", fps=16)
dist.destroy_process_group()
