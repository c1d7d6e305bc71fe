"""Running `ringlet generate`."""

import os

from tests.support.commands import python

GENERATE = ["-m", "ringlet", "generate"]
ON_CPU = os.environ | {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}
ON_CPU["PYTHONWARNINGS"] = "ignore:CUDA is not available"  # from importing diffusers 0.36


def generate(folder, *arguments, launcher=(), env=ON_CPU, fresh=False):
    return python(*launcher, *GENERATE, *arguments, cwd=folder, env=env, fresh=fresh)
