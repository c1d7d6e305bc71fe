"""Denoisers at full size with random weights, and one step of each for every implementation."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import diffusers
import torch
from torch import Tensor

from ... import ContextParallelConfig, compile, enable_parallelism, set_attention_backend

Step = Callable[[], Tensor]


def _flux_input(side: int, text: int, config: Any) -> dict[str, Tensor]:
    ids = torch.cartesian_prod(torch.arange(1), torch.arange(side), torch.arange(side))
    return {
        "hidden_states": torch.randn(1, side**2, config.in_channels),
        "encoder_hidden_states": torch.randn(1, text, config.joint_attention_dim),
        "pooled_projections": torch.randn(1, config.pooled_projection_dim),
        "timestep": torch.tensor([0.5]),
        "guidance": torch.tensor([3.5]),
        "img_ids": ids,
        "txt_ids": torch.zeros(text, 3),
    }


def _wan_input(latents: tuple[int, int, int], text: int, config: Any) -> dict[str, Tensor]:
    return {
        "hidden_states": torch.randn(1, config.in_channels, *latents),
        "encoder_hidden_states": torch.randn(1, text, config.text_dim),
        "timestep": torch.tensor([500.0]),
    }


class Model(NamedTuple):
    kind: str
    config: dict[str, Any]
    input_for: Callable[[Any], dict[str, Tensor]]

    def builder(self, layers: int | None) -> Callable[[], Any]:
        """`layers` cuts each list of blocks."""
        cut = {key: layers for key in self.config if layers and key.endswith("_layers")}
        return functools.partial(getattr(diffusers, self.kind), **self.config | cut)


@contextlib.contextmanager
def building_on(device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """Weights are drawn from one seed, where they will stay."""
    torch.manual_seed(0)
    torch.set_default_dtype(dtype)
    try:
        with device:
            yield
    finally:
        torch.set_default_dtype(torch.float32)


_FLUX = "FluxTransformer2DModel"
_DEV = {"guidance_embeds": True, "num_layers": 19, "num_single_layers": 38}
_TINY = {
    "num_layers": 1,
    "num_single_layers": 1,
    "num_attention_heads": 8,
    "attention_head_dim": 16,
}
_WAN = "WanTransformer3DModel"
_WAN_1_3B = {"num_attention_heads": 12, "ffn_dim": 8960, "num_layers": 30}
_WAN_TINY = {"num_attention_heads": 2, "attention_head_dim": 16, "ffn_dim": 32, "num_layers": 2}
MODELS = {
    "flux-1024": Model(_FLUX, _DEV, functools.partial(_flux_input, 64, 512)),
    "flux-2048": Model(_FLUX, _DEV, functools.partial(_flux_input, 128, 512)),
    # 81 frames each
    "wan-480p": Model(_WAN, _WAN_1_3B, functools.partial(_wan_input, (21, 60, 104), 512)),
    "wan-720p": Model(_WAN, _WAN_1_3B, functools.partial(_wan_input, (21, 90, 160), 512)),
    "wan-tiny": Model(_WAN, _WAN_TINY, functools.partial(_wan_input, (5, 24, 32), 8)),
    "tiny": Model(
        _FLUX, _DEV | _TINY | {"axes_dims_rope": (4, 6, 6)}, functools.partial(_flux_input, 8, 8)
    ),
}


class Steps:
    """Each implementation gets a model of its own, and all of those share one set of weights."""

    def __init__(
        self, name: str, device: torch.device, dtype: torch.dtype, layers: int | None
    ) -> None:
        self._build = MODELS[name].builder(layers)
        with building_on(device, dtype):
            self.model = self._build().requires_grad_(False).eval()
        given = MODELS[name].input_for(self.model.config)
        self._input = {k: x.to(device, dtype) for k, x in given.items()}

    def _twin(self) -> Any:
        with torch.device("meta"):
            model = self._build().eval()
        for own, first in zip(model.modules(), self.model.modules(), strict=True):
            for name, x in (
                *first.named_parameters(recurse=False),
                *first.named_buffers(recurse=False),
            ):
                setattr(own, name, x)
        return model

    def _step_of(self, model: Any) -> Step:
        return lambda: model(**self._input, return_dict=False)[0]

    def ours(
        self,
        config: ContextParallelConfig,
        backend: str,
        quantize: bool = False,
        sparsity: float = 0.0,
    ) -> Step:
        """With `sparsity`, it is a step past the exact first ones."""
        model = self._twin()
        if config != ContextParallelConfig():
            enable_parallelism(model, config)
        set_attention_backend(model, backend, quantize=quantize, sparsity=sparsity, exact_steps=0)
        compile(model)
        return self._step_of(model)

    def stock(self, config: ContextParallelConfig, compiled: bool = False) -> Step:
        model = self._twin()
        if config != ContextParallelConfig():
            if config.ring_degree > 1:  # Its default backend returns no LSE.
                for layer in model.modules():
                    if hasattr(layer, "processor"):
                        layer.set_attention_backend("_native_cudnn")
            degrees = config.ring_degree, config.ulysses_degree
            model.enable_parallelism(config=diffusers.ContextParallelConfig(*degrees))
        if compiled:
            model.compile_repeated_blocks(dynamic=False)
        return self._step_of(model)

    def stock_captured(self, config: ContextParallelConfig) -> Step:
        step, graph = self.stock(config, compiled=True), torch.cuda.CUDAGraph()
        step()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            out = step()

        def replay() -> Tensor:
            graph.replay()
            return out

        return replay
