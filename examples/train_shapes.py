"""Train the built-in model, with context parallelism beside FSDP2.

torchrun --nproc-per-node 4 examples/train_shapes.py OUTPUT --ulysses 2
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import ringlet
from ringlet.shapes.model import denoise, noise_share, untrained_transformer
from ringlet.shapes.pictures import random_pictures

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("output", type=Path, help="a folder for the model and its losses")
parser.add_argument("--ulysses", type=int, default=1, help="ranks that share each picture")
parser.add_argument("--backend", default="auto", help="or 'torch', to train without Ringlet")
parser.add_argument("--steps", type=int, default=3000)
parser.add_argument("--batch", type=int, default=16, help="of each data-parallel group")
parser.add_argument("--size", type=int, default=256)
args = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group(dist.get_default_backend_for_device(device))
ranks = dist.get_world_size()
mesh = init_device_mesh(
    device, (ranks // args.ulysses, args.ulysses), mesh_dim_names=("data", "ulysses")
)

torch.manual_seed(0)
model = untrained_transformer().to(device)
if args.backend != "torch":
    ringlet.enable_parallelism(model, ringlet.ContextParallelConfig(1, args.ulysses, mesh=mesh))
    ringlet.set_attention_backend(model, args.backend)
else:  # With torch 2.11, cuDNN's attention ends this run with an illegal memory access.
    torch.backends.cuda.enable_cudnn_sdp(False)
if ranks > 1:  # Over all ranks: the average of all their gradients is that of the whole batch.
    fully_shard(model, mesh=init_device_mesh(device, (ranks,)))


class Denoiser(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model = model

    def forward(self, noisy, level, prompts):
        with torch.autocast(device, torch.bfloat16, device == "cuda", cache_enabled=False):
            return denoise(self.model, noisy, level, prompts)


def examples(shrink):
    """Pictures, and what the model is given: them with noise, its level, and their prompts."""
    pictures, prompts = random_pictures(args.batch * shrink**2, args.size // shrink, generator)
    level = torch.rand(len(pictures), device=device, generator=generator)
    noise = torch.randn(pictures.shape, device=device, generator=generator)
    return pictures, (torch.lerp(pictures, noise, noise_share(level)), level, prompts)


# The ranks that share a picture must draw the same one.
generator = torch.Generator(device).manual_seed(mesh.get_local_rank("data"))
denoisers = {shrink: Denoiser() for shrink in (1, 2)}
if device == "cuda" and ranks == 1:  # Python would set the pace of so small a model.
    for shrink, denoiser in denoisers.items():
        torch.cuda.make_graphed_callables(denoiser, examples(shrink)[1], allow_unused_input=True)

optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)
schedule = torch.optim.lr_scheduler.OneCycleLR(
    optimizer, 2e-3, args.steps, pct_start=0.05, anneal_strategy="linear", cycle_momentum=False
)
losses = torch.zeros(args.steps, device=device)
for step in range(args.steps):
    shrink = 2 if step % 4 == 3 else 1  # The length may change from step to step.
    pictures, given = examples(shrink)
    clean = denoisers[shrink](*given)
    # The root of each picture's error, or else the noisiest would outweigh those that fix edges.
    loss = (clean - pictures).square().mean((1, 2, 3)).sqrt().mean()
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    schedule.step()
    losses[step] = loss.detach()
    if step % 250 == 0 and dist.get_rank() == 0:
        print(f"Step {step}: loss {loss.item():.4f}", flush=True)

dist.all_reduce(losses)
weights = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
if dist.get_rank() == 0:
    trained = untrained_transformer()
    trained.load_state_dict(weights)
    trained.half().save_pretrained(args.output)
    (args.output / "losses.txt").write_text("".join(f"{x / ranks}\n" for x in losses.tolist()))
dist.destroy_process_group()
