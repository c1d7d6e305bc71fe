"""The processors of the two Wan Animates, in which each frame attends to keys of its own.

A shard begins and ends inside a frame, so they find each token's frame from its position.
"""

from typing import Any

import torch
from torch import Tensor

from .dispatching import Dispatching, Frames, on_own_queries, start_of


class WanAnimateFaceBlockAttnProcessor(Dispatching):
    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        attention_mask: Tensor | None = None,
    ) -> Tensor:
        sharding, count = self.sharding_of(hidden_states), encoder_hidden_states.shape[1]
        if sharding.length % count:
            raise ValueError(
                f"face_pixel_values gives {count} latent frames, which don't divide the video's "
                f"{sharding.length} tokens. Pass a face for each frame of the video."
            )
        face = attn.pre_norm_kv(encoder_hidden_states).flatten(1, 2)
        fused = attn.fused_projections
        pair = attn.to_kv(face).chunk(2, -1) if fused else (attn.to_k(face), attn.to_v(face))
        k, v = (x.unflatten(2, (attn.heads, -1)).unflatten(1, (count, -1)) for x in pair)
        q = attn.to_q(attn.pre_norm_q(hidden_states)).unflatten(2, (attn.heads, -1))
        q, k = attn.norm_q(q), attn.norm_k(k)

        def attend(q: Tensor, start: int) -> Tensor:
            frames = Frames(start, q.shape[1], sharding.length // count)
            keys, values = (x[:, frames.first : frames.stop].flatten(0, 1) for x in (k, v))
            return frames.as_tokens(self.attend(frames.as_batch(q), keys, values))

        out = attn.to_out(on_own_queries(attend, q, sharding).flatten(2).type_as(q))
        return out if attention_mask is None else out * attention_mask.flatten(1)


class WanAnimate2AttnProcessor(Dispatching):
    """A token sees the whole video, and the frame before its own in the cached reference.

    diffusers pads both with zeros to a fixed size, and gives FlexAttention a mask that leaves those
    zeros visible. Here the video, the reference and the zeros are three parts of one softmax, which
    are merged by their LSE. The cache holds whole sequences, as in one process.
    """

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        rotary_emb: Tensor,
        grid_sizes: Tensor,
        kv_cache: Any,
        kv_cache_mode: str,
        rope_stride: int = 1,
        reference_rotary_emb: Any = None,
        reference_grid_sizes: Any = None,
        reference_rope_stride: int = 1,
        attention_mask: Any = None,
        origin_latent_frames: Any = None,
        origin_latent_hw: Any = None,
    ) -> Tensor:
        if attn.fused_projections:
            q, k, v = attn.to_qkv(hidden_states).chunk(3, -1)
        else:
            q, k, v = (project(hidden_states) for project in (attn.to_q, attn.to_k, attn.to_v))
        q, k, v = (x.unflatten(2, (attn.heads, -1)) for x in (attn.norm_q(q), attn.norm_k(k), v))
        sharding, site, grids = self.sharding_of(q), self._parallel_config, grid_sizes.tolist()
        if kv_cache_mode == "extract":
            kv_cache.store(sharding.gather(k, 1), sharding.gather(v, 1))
        start = start_of(sharding)
        places = torch.arange(start, start + q.shape[1], device=q.device)
        q, k = (_rotate(x, places, grids, rotary_emb, rope_stride).type_as(v) for x in (q, k))
        if kv_cache_mode == "extract":
            out = self.attend(q, k, v, site=site)
        else:
            references = reference_grid_sizes.tolist()
            (count, size), (known, known_size) = _frames_of(grids), _frames_of(references)
            if count > origin_latent_frames + 1 or max(size, known_size) > origin_latent_hw:
                raise ValueError(
                    f"origin_len and origin_area allow {origin_latent_frames + 1} latent frames of "
                    f"{origin_latent_hw} tokens, but the video has {count} of {size}, and the "
                    f"reference's have {known_size}. Pass the size of a whole segment."
                )
            # A frame without a reference is given the nearest, and then no weight.
            frames = Frames(start, q.shape[1], size)
            before = torch.arange(frames.first - 1, frames.stop - 1, device=q.device)
            needed = before.clamp(0, known - 1)[:, None] * known_size
            needed = (needed + torch.arange(known_size, device=q.device)).flatten()
            keys, values = (x[:, needed] for x in kv_cache.get())
            keys = _rotate(keys, needed, references, reference_rotary_emb, reference_rope_stride)
            keys, values = (x.reshape(-1, known_size, *v.shape[2:]) for x in (keys, values))
            reference = self.attend(frames.as_batch(q), keys.type_as(v), values, return_lse=True)
            video = self.attend(q, k, v, site=site, return_lse=True)

            frame = (places // size)[:, None]
            has_reference = (frame > 0) & (frame <= known)
            zeros = (origin_latent_frames + 1) * origin_latent_hw - count * size
            zeros = zeros + (frame > 0) * origin_latent_hw - has_reference * known_size
            out = _merge(video, [frames.as_tokens(x) for x in reference], has_reference, zeros)
        return attn.to_out[1](attn.to_out[0](out.flatten(2).type_as(q)))


def _frames_of(grids: list[list[int]]) -> tuple[int, int]:
    """Their number and size, for which diffusers reads only the first sample."""
    count, height, width = grids[0]
    return count, height * width


def _rotate(x: Tensor, places: Tensor, grids: Any, table: Tensor, stride: int) -> Tensor:
    """RoPE for the tokens at these places of each sample's grid, in diffusers' precision."""
    third = table.shape[1] // 3
    time, rows, columns = table.split([table.shape[1] - 2 * third, third, third], 1)
    angles = [
        torch.cat([time[places // (h * w) * stride], rows[places // w % h], columns[places % w]], 1)
        for _, h, w in grids
    ]
    pairs = torch.view_as_complex(x.double().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * torch.stack(angles)[:, :, None]).flatten(3).float()


def _merge(video: Any, reference: Any, has_reference: Tensor, zeros: Tensor) -> Tensor:
    """Each is an output and its LSE. A key of zeros has a score of 0, and adds no value."""
    hidden = reference[1].masked_fill(~has_reference, -torch.inf)
    lses = torch.stack([video[1], hidden, zeros.to(hidden.dtype).log().expand_as(hidden)])
    weights = lses.softmax(0)[..., None]
    return weights[0] * video[0] + weights[1] * reference[0]
