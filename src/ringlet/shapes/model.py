"""The model works on pixels, with no autoencoder, and predicts the clean picture."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import diffusers
import torch
import torch.nn.functional as F
from torch import Tensor

from .pictures import WORDS, read_prompt

BUILT_IN = "ringlet:shapes"  # Its name, which no Hub id can have
PATCH = 8
WEIGHTS = Path(__file__).with_name("weights")
_GRID = 32  # Positions span this at any size, so that a picture scales with its size.


def untrained_transformer() -> Any:
    return diffusers.FluxTransformer2DModel(
        in_channels=3 * PATCH**2,
        num_layers=1,
        num_single_layers=6,
        attention_head_dim=64,
        num_attention_heads=2,
        joint_attention_dim=len(WORDS),
        pooled_projection_dim=len(WORDS),
        axes_dims_rope=(4, 30, 30),
    )


def noise_share(level: Tensor) -> Tensor:
    """For levels from 0 to 1. A shape spans so many pixels that it shows through 98% of noise."""
    return torch.sigmoid(7 * level - 1.5).view(-1, 1, 1, 1)


def denoise(transformer: Any, noisy: Tensor, level: Tensor, prompts: Tensor) -> Tensor:
    patches = F.pixel_unshuffle(noisy, PATCH)
    axes = [(torch.arange(n, device=noisy.device) + 0.5) * _GRID / n for n in patches.shape[2:]]
    # Rotations tell only distances, so the two words mark a corner and the centre.
    landmarks = torch.arange(2, device=noisy.device)[:, None] * _GRID / 2
    words = F.one_hot(prompts, len(WORDS)).to(transformer.dtype)
    [clean] = transformer(
        hidden_states=patches.flatten(2).transpose(1, 2).to(transformer.dtype),
        encoder_hidden_states=words,
        pooled_projections=words.sum(1),
        timestep=level / 50,  # FLUX's embedding of it would otherwise vary too fast to learn.
        img_ids=F.pad(torch.cartesian_prod(*axes), (1, 0)),
        txt_ids=F.pad(landmarks.expand(2, 2), (1, 0)),
        return_dict=False,
    )
    return F.pixel_shuffle(clean.transpose(1, 2).reshape(patches.shape).float(), PATCH)


class ShapesPipeline(diffusers.DiffusionPipeline):
    vae_scale_factor = PATCH // 2  # A size must be a multiple of twice this, as in FLUX.

    def __init__(self, transformer: Any) -> None:
        super().__init__()
        self.register_modules(transformer=transformer)

    @classmethod
    def trained(cls, dtype: torch.dtype = torch.float32, **options: Any) -> "ShapesPipeline":
        options = {"torch_dtype": dtype} | options
        return cls(diffusers.FluxTransformer2DModel.from_pretrained(WEIGHTS, **options))

    @torch.no_grad()
    def __call__(
        self,
        prompt: str,
        generator: torch.Generator | None = None,
        height: int = 256,
        width: int = 256,
        num_inference_steps: int = 12,
        output_type: str = "np",
        callback_on_step_end: Callable[..., dict[str, Tensor]] | None = None,
    ) -> Any:
        for name, size in (("height", height), ("width", width)):
            if size <= 0 or size % PATCH:
                raise ValueError(f"{name} is {size}. Pass a multiple of {PATCH}.")
        if output_type not in ("np", "pil"):
            raise ValueError(f"output_type is {output_type!r}. Pass 'np' or 'pil'.")
        prompts = read_prompt(prompt).to(self.device)
        clean = torch.zeros(1, 3, height, width, device=self.device)
        levels = torch.linspace(1, 0, num_inference_steps, device=self.device)[:, None]
        for step, level in enumerate(self.progress_bar(levels)):
            # New noise in each step gives rounder circles.
            noise = torch.randn(clean.shape, generator=generator).to(self.device)
            noisy = torch.lerp(clean, noise, noise_share(level))
            clean = denoise(self.transformer, noisy, level, prompts).clamp(-1, 1)
            if callback_on_step_end:
                changes = callback_on_step_end(self, step, level, {"latents": clean})
                clean = changes.get("latents", clean)
        images = (clean / 2 + 0.5).permute(0, 2, 3, 1).cpu().numpy()
        return diffusers.ImagePipelineOutput(
            images if output_type == "np" else self.numpy_to_pil(images)
        )
