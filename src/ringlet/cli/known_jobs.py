"""The steps and the generations that `plan` projects by name."""

from dataclasses import replace

from ..parallel.cost import Work
from ..parallel.generation import Generation

_FLUX = Work(heads=24, kv_heads=24, head_size=128, tokens=4608, layers=57, parameters=6.5e9)
_WAN = Work(heads=12, kv_heads=12, head_size=128, tokens=32760, layers=30, parameters=1.3e9)
STEPS = {
    "flux-1024": _FLUX,
    "flux-2048": replace(_FLUX, tokens=16896),
    "wan-480p": _WAN,
    "wan-720p": replace(_WAN, tokens=75600),
    "hunyuan-720p": replace(_FLUX, tokens=119056, layers=60, parameters=6.8e9),
    "llama-8b-128k": Work(
        heads=32, kv_heads=8, head_size=128, tokens=131072, causal=True, layers=32, parameters=7e9
    ),
}

# The seconds are one GPU's, from `ringlet bench --generation` and `--vae`.
_FOUR_STEPS = Generation(branch=_FLUX, steps=4, text_seconds=0.033)
_GUIDED = Generation(branch=_WAN, steps=20, branches=2, text_seconds=0.067)
GENERATIONS = {
    name: replace(job, branch=STEPS[name], vae_seconds=seconds, latent_rows=rows)
    for name, job, seconds, rows in (
        ("flux-1024", _FOUR_STEPS, 0.09, 128),
        ("flux-2048", _FOUR_STEPS, 0.42, 256),
        ("wan-480p", _GUIDED, 2.1, 60),
        ("wan-720p", _GUIDED, 4.7, 90),
    )
}
