"""IP-Adapter under a plan. Its processors attend again, from the image to an image prompt."""

from typing import Any

import torch
from torch import Tensor, nn

from ..parallel.sharding import Sharding
from .dispatch import Site

_FLUX, _SD3 = "FluxIPAdapterAttnProcessor", "SD3IPAdapterJointAttnProcessor2_0"
# Each attends first as the processor that it replaces does.
_REPLACED = {_FLUX: "FluxAttnProcessor", _SD3: "JointAttnProcessor2_0"}
_PROJECTIONS = ("encoder_hid_proj", "image_proj")
_OF_PROMPT = ("to_k_ip", "to_v_ip", "norm_ip", "norm_ip_k")  # modules of a processor
_PROMPT = "image prompt"


def replaced_by(kind: type) -> str | None:
    """If it is an IP-Adapter's processor that we serve, the name of the one that it replaces."""
    return _REPLACED.get(kind.__name__) if kind.__module__.startswith("diffusers.") else None


def is_ip_adapter(kind: type) -> bool:
    return any(
        x.__module__.startswith("diffusers.") and "IPAdapter" in x.__name__ for x in kind.__mro__
    )


def to_prompt(
    kind: type, site: Site, q: Tensor, k: Tensor, v: Tensor
) -> tuple[Site, Tensor, Tensor]:
    """The site, keys and values of a later call. Every rank holds the whole prompt."""
    if kind.__name__ == _FLUX:  # Its keys are the prompt alone, and its first stream is the text.
        return Site(site.streams, site.queries[1:] or site.queries, (_PROMPT,), False), k, v
    image = q.shape[1]  # SD3 joins the prompt to the image's keys, so a rank takes its share.
    prompt = Sharding(site.streams.mesh, k.shape[1] - image)
    k, v = (torch.cat([x[:, :image], prompt.split(x[:, image:], 1)], 1) for x in (k, v))
    return _WithPrompt(site, prompt.length), k, v


class _WithPrompt(Site):
    def __init__(self, site: Site, length: int) -> None:
        super().__init__(site.streams, site.queries[:1], (site.queries[0], _PROMPT), True)
        self._length = length

    def key_sharding(self, key: Tensor) -> Sharding:
        image = self.streams.sharding(self.queries, key, 1)
        return Sharding(self.streams.mesh, (image.length, self._length))


def projections(model: nn.Module) -> dict[str, nn.Module]:
    """The adapter's own modules, which embed the prompt before the blocks run. By path."""
    found: dict[str, Any] = {name: model._modules.get(name) for name in _PROJECTIONS}
    return {name: x for name, x in found.items() if "IPAdapter" in type(x).__name__}


def prompt_modules(model: nn.Module, layers: list[nn.Module]) -> list[Any]:
    """Those that see only the prompt, and so no shards. `layers` are the model's attention."""
    tables = [processor._modules for processor in _with_weights(layers)]
    own = [table[name] for table in tables for name in _OF_PROMPT if name in table]
    return [*projections(model).values(), *own]


def scales(layers: list[nn.Module]) -> list[Any]:
    """They are no weights, and a scale of 0 skips an attention, so ranks must compare them."""
    return [vars(processor).get("scale") for processor in _with_weights(layers)]


def _with_weights(layers: list[nn.Module]) -> list[Any]:
    return [layer._modules["processor"] for layer in layers if "processor" in layer._modules]
