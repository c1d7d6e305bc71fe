"""Train a LoRA for Wan with accelerate, with context parallelism beside data parallelism.

torchrun --nproc-per-node 8 examples/train_wan_lora.py CLIPS OUTPUT --ulysses 4

CLIPS is a folder of .mp4 files of one size, each with its caption in a .txt file of the same name.
`pipe.load_lora_weights(OUTPUT)` loads the result.
"""

import argparse
from pathlib import Path

import imageio
import numpy
import peft
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from diffusers import WanPipeline
from diffusers.training_utils import cast_training_params
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DistributedSampler

import ringlet

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("clips", type=Path)
parser.add_argument("output", type=Path)
parser.add_argument("--model", default="Wan-AI/Wan2.1-T2V-1.3B-Diffusers")
parser.add_argument("--ulysses", type=int, default=1, help="ranks that share each clip")
parser.add_argument("--frames", type=int, default=81, help="from the start of each clip")
parser.add_argument("--epochs", type=int, default=20)
parser.add_argument("--learning-rate", type=float, default=1e-4)
parser.add_argument("--precision", choices=["bf16", "no"], default="bf16")
args = parser.parse_args()

accelerator = Accelerator(mixed_precision=args.precision, cpu=not torch.cuda.is_available())
device, groups = accelerator.device, accelerator.num_processes // args.ulysses
mesh = init_device_mesh(device.type, (groups, args.ulysses), mesh_dim_names=("data", "ulysses"))
group = mesh.get_local_rank("data")

dtype = torch.bfloat16 if args.precision == "bf16" else torch.float32
pipe = WanPipeline.from_pretrained(args.model, torch_dtype={"default": dtype, "vae": torch.float32})
pipe.to(device)


@torch.no_grad()
def encoded(clip, pipe):
    """Its latents and its caption's embeddings."""
    with imageio.get_reader(clip) as reader:
        frames = numpy.stack([reader.get_data(n) for n in range(args.frames)])
    video = torch.from_numpy(frames).to(device).permute(3, 0, 1, 2)[None] / 127.5 - 1
    latents, vae = pipe.vae.encode(video).latent_dist.mode(), pipe.vae.config
    mean, std = latents.new_tensor([vae.latents_mean, vae.latents_std])[..., None, None, None]
    caption = clip.with_suffix(".txt").read_text("utf-8")
    text, _ = pipe.encode_prompt(caption, do_classifier_free_guidance=False)
    return ((latents - mean) / std).cpu(), text.cpu()


examples = [encoded(clip, pipe) for clip in sorted(args.clips.glob("*.mp4"))]
transformer = pipe.transformer.requires_grad_(False).train()
del pipe  # to free the text encoder

torch.manual_seed(0)
lora = peft.LoraConfig(r=16, lora_alpha=16, target_modules=["to_q", "to_k", "to_v", "to_out.0"])
transformer.add_adapter(lora)
cast_training_params(transformer)
transformer.enable_gradient_checkpointing(
    lambda block, *given: checkpoint(
        block, *given, use_reentrant=False, context_fn=ringlet.keep_attention
    )
)
ringlet.enable_parallelism(transformer, ringlet.ContextParallelConfig(1, args.ulysses, mesh=mesh))
weights = [x for x in transformer.parameters() if x.requires_grad]
# DDP averages the gradients over all ranks, which gives the mean of the groups' gradients.
model, optimizer = accelerator.prepare(transformer, torch.optim.AdamW(weights, args.learning_rate))

# The ranks of a group must take the same clip and the same noise. So the sampler counts groups, and
# isn't passed to `prepare`, which would give each rank a clip of its own.
sampler = DistributedSampler(examples, num_replicas=groups, rank=group)
generator = torch.Generator(device).manual_seed(group)
for epoch in range(args.epochs):
    sampler.set_epoch(epoch)
    losses = []
    for index in sampler:
        latents, text = (x.to(device) for x in examples[index])
        noise = torch.randn(latents.shape, device=device, generator=generator)
        level = torch.randn(1, device=device, generator=generator).sigmoid()
        [velocity] = model(torch.lerp(latents, noise, level), level * 1000, text, return_dict=False)
        loss = F.mse_loss(velocity.float(), noise - latents)
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    mean = accelerator.reduce(torch.stack(losses).mean(), "mean")
    if accelerator.is_main_process:
        print(f"Epoch {epoch}: loss {mean.item():.6f}", flush=True)

if accelerator.is_main_process:
    WanPipeline.save_lora_weights(args.output, peft.get_peft_model_state_dict(transformer))
accelerator.end_training()
