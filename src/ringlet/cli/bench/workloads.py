"""What is measured."""

import re
from typing import Any, NamedTuple

import torch

from ...masks import band


class Workload(NamedTuple):
    shape: tuple[int, ...]  # batch, heads, tokens, head size
    causal: bool = False
    window: int | None = None  # the keys that a query sees before its own
    key_gap: bool = False  # a key mask hides a run in the middle
    dropout_p: float = 0.0
    backward: bool = False
    graph: bool = False  # replayed from a CUDA graph

    def __str__(self) -> str:
        chosen = list(self._asdict().items())[1:]
        options = [name if value is True else f"{name} {value}" for name, value in chosen if value]
        return ", ".join(["x".join(map(str, self.shape)), *options])

    def options(self, device: torch.device) -> dict[str, Any]:
        """The arguments of `ringlet.attention` that differ from their defaults."""
        batch, _, tokens, _ = self.shape
        options: dict[str, Any] = {"causal": True} if self.causal else {}
        if self.window is not None:
            options["window"] = (self.window, 0)
        if self.dropout_p:
            options["dropout_p"] = self.dropout_p
        if self.key_gap:
            options["key_mask"] = torch.ones(batch, tokens, dtype=torch.bool, device=device)
            options["key_mask"][:, tokens // 32 : tokens // 32 + tokens // 16] = False
        return options

    @property
    def operations(self) -> float:
        """Floating-point operations on visible pairs. Backward counts 2.5 times the forward."""
        batch, heads, tokens, size = self.shape
        right = 0 if self.causal or self.window is not None else None
        block = band(tokens, tokens, 0, self.window, right)
        pairs = (block.area if block else 0) - self.key_gap * tokens * (tokens // 16)
        return 4 * batch * heads * pairs * size * (2.5 if self.backward else 1)


_TRAINING = (2, 16, 8192, 128)
PRESETS = {
    "flux-1024": Workload((1, 24, 4608, 128)),
    "flux-2048": Workload((1, 24, 16896, 128)),
    "wan-480p": Workload((1, 12, 32640, 128)),
    "cogvideox": Workload((1, 30, 17664, 64)),
    "flux-ulysses-8": Workload((1, 3, 4608, 128), graph=True),
    "full": Workload(_TRAINING),
    "full-backward": Workload(_TRAINING, backward=True),
    "causal": Workload(_TRAINING, causal=True),
    "causal-backward": Workload(_TRAINING, causal=True, backward=True),
    "dropout": Workload(_TRAINING, causal=True, dropout_p=0.1),
    "dropout-backward": Workload(_TRAINING, causal=True, dropout_p=0.1, backward=True),
    "window": Workload((1, 32, 16384, 128), causal=True, window=4096),
    "key-mask": Workload((2, 24, 4608, 128), key_gap=True),
}


def parse(name: str) -> Workload:
    if name in PRESETS:
        return PRESETS[name]
    if re.fullmatch(r"[1-9]\d*(x[1-9]\d*){3}", name):
        return Workload(tuple(map(int, name.split("x"))))
    raise ValueError(
        f"The shape {name!r} is unknown. Give batch x heads x tokens x head size, such as "
        f"1x24x4608x128, or one of {', '.join(PRESETS)}."
    )
