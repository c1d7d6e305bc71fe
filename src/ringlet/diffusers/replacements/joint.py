"""Processors in place of two whose handling of padding can't be sharded.

HunyuanVideo 1.5 builds a dense mask from it, and Mochi drops padded tokens sample by sample. Here
padding only hides keys. The padded tokens' own values then differ, and nothing reads them.
"""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from diffusers.models.attention_dispatch import dispatch_attention_fn
from diffusers.models.embeddings import apply_rotary_emb
from torch import Tensor


class HunyuanVideo15AttnProcessor2_0:
    _attention_backend: Any = None
    _parallel_config: Any = None
    _options: ClassVar[dict[str, Any]] = {}

    def rotate(self, x: Tensor, angles: Any) -> Tensor:
        return apply_rotary_emb(x, angles, sequence_dim=1)

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        attention_mask: Tensor,
        image_rotary_emb: Any = None,
    ) -> tuple[Tensor, Tensor]:
        def heads(x: Tensor, project: Any, norm: Any = None, angles: Any = None) -> Tensor:
            x = project(x).unflatten(2, (attn.heads, -1))
            x = x if norm is None else norm(x)
            return x if angles is None else self.rotate(x, angles)

        video, text = hidden_states, encoder_hidden_states
        pairs = [
            (
                heads(video, attn.to_q, attn.norm_q, image_rotary_emb),
                heads(text, attn.add_q_proj, attn.norm_added_q),
            ),
            (
                heads(video, attn.to_k, attn.norm_k, image_rotary_emb),
                heads(text, attn.add_k_proj, attn.norm_added_k),
            ),
            (heads(video, attn.to_v), heads(text, attn.add_v_proj)),
        ]
        q, k, v = (torch.cat(pair, 1) for pair in pairs)
        site = self._parallel_config
        keys = site.key_sharding(k).length if site is not None and site.sharded else k.shape[1]
        visible = F.pad(attention_mask.bool(), (keys - attention_mask.shape[1], 0), value=True)
        route = {"backend": self._attention_backend, "parallel_config": site}
        out = dispatch_attention_fn(
            q, k, v, visible[:, None, None], attention_kwargs=self._options, **route
        )
        video, text = out.flatten(2).to(q.dtype).split([video.shape[1], text.shape[1]], 1)
        for layer in attn.to_out:
            video = layer(video)
        text_out = getattr(attn, "to_add_out", None)
        return video, text if text_out is None else text_out(text)


class MochiAttnProcessor2_0(HunyuanVideo15AttnProcessor2_0):
    _options: ClassVar = {"style": (3, ("dropout_p", "is_causal"))}  # as diffusers' own calls torch

    def rotate(self, x: Tensor, angles: Any) -> Tensor:
        cos, sin = angles  # [tokens, heads, size / 2]
        real, imaginary = x.float().unflatten(-1, (-1, 2)).unbind(-1)
        turned = [real * cos - imaginary * sin, imaginary * cos + real * sin]
        return torch.stack(turned, -1).flatten(-2).to(x.dtype)
