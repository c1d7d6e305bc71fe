"""Refusing the derivatives that Ringlet's ops lack. torch would take a missing tangent for 0."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from .errors import UnsupportedError

_WAY_OUT = (
    "For that, call torch's scaled_dot_product_attention on one device, inside "
    "torch.nn.attention.sdpa_kernel(SDPBackend.MATH)."
)


class _WithoutTangent(torch.autograd.Function):
    """The identity. torch asks for its tangent only if the input has one, under any transform."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, name: str) -> Tensor:
        return x.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, str], output: Tensor) -> None:
        ctx.name = inputs[1]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        raise UnsupportedError(
            f"{ctx.name} has a tangent, from torch.func.jvp or forward_ad, and Ringlet has no "
            f"forward-mode derivative. {_WAY_OUT}"
        )


def refuse_tangent(name: str, x: Any) -> None:
    """Call it where `forward_ad._current_level` isn't -1."""
    if isinstance(x, Tensor) and x.is_floating_point():
        _WithoutTangent.apply(x, name)


def refuse_second_derivative(ctx: Any, *gradients: Any) -> NoReturn:
    raise UnsupportedError(
        f"A gradient made with create_graph=True is being differentiated, and Ringlet has no "
        f"second derivative. {_WAY_OUT}"
    )
