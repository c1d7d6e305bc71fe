"""Popular pipelines of diffusers, tiny and with every switch on, against one process.

    python -m tests.sweeps.diffusers_pipelines [PIPELINE ...]

It prints each setting's largest error, and the part of one process's FLOPs that the busiest rank
still computes. It fails unless all match.
"""

import argparse
import sys

import torch

import ringlet
from ringlet import ContextParallelConfig, ParallelConfig
from tests.sweeps.diffusers_models import (
    TOLERANCE,
    CountingFlops,
    Run,
    error_of,
    pools,
    quiet,
    shares,
)
from tests.sweeps.tiny_diffusers.pipelines import RECIPES

SWITCHES = {"parallel_vae": True, "shard_weights": True}
SETTINGS = {  # The number of ranks, and the config or None for `ParallelConfig.auto`
    "guidance 2": (2, ParallelConfig(cfg_degree=2, **SWITCHES)),
    "ring 3": (3, ParallelConfig(ContextParallelConfig(3, 1), **SWITCHES)),
    "2 x Ulysses 2": (4, ParallelConfig(ContextParallelConfig(1, 2), cfg_degree=2, **SWITCHES)),
    "auto": (4, None),
}


def generate(name, setting=None):
    """Twice, because a first call may learn what later ones rely on. The second is a batch."""
    torch.manual_seed(0)
    pipeline, given = RECIPES[name]()
    pipeline.set_progress_bar_config(disable=True)
    if setting:
        ringlet.enable_parallelism(pipeline, SETTINGS[setting][1] or ParallelConfig.auto(pipeline))
    outputs, counter = [_call(pipeline, given, 0)], CountingFlops()
    if "prompt" in given and "control_image" not in given:
        given |= {
            k: [x, f"{x}s too"] for k, x in given.items() if k in ("prompt", "negative_prompt")
        }
    with counter.everywhere():
        outputs.append(_call(pipeline, given, 1))
    return Run(outputs, counter.flops)


def _call(pipeline, given, seed):
    torch.manual_seed(seed)
    generator = torch.Generator().manual_seed(seed)
    output = pipeline(**given, generator=generator, num_inference_steps=3, output_type="pt")
    return output if torch.is_tensor(output) else output[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pipelines", nargs="*", help=f"of {', '.join(RECIPES)}; by default, all")
    parser.add_argument("--setting", choices=SETTINGS, action="append", help="by default, all")
    arguments = parser.parse_args()
    if unknown := set(arguments.pipelines) - set(RECIPES):
        parser.error(f"there is no recipe for {', '.join(sorted(unknown))}")

    quiet()
    failed = False
    with pools() as ranks:
        for name in arguments.pipelines or RECIPES:
            expected = generate(name)
            for setting in arguments.setting or SETTINGS:
                pool = ranks(SETTINGS[setting][0])
                by_rank, failures = zip(*pool.attempt(generate, name, setting), strict=True)
                if failure := next(filter(None, failures), None):
                    pool.close()  # Its ranks may be out of step.
                    verdict = f"FAILS\n{failure}"
                else:
                    error = max(error_of(x.outputs, expected.outputs) for x in by_rank)
                    verdict = f"{'matches' if error <= TOLERANCE else 'WRONG'} {error:.0e}"
                    verdict += "".join(
                        f", {k} {x:.2f}" for k, x in shares(by_rank, expected).items()
                    )
                failed |= not verdict.startswith("matches")
                print(f"{name:20} {setting:15} {verdict}", flush=True)
    return int(failed)


if __name__ == "__main__":
    from tests.sweeps import diffusers_pipelines  # Ranks find its functions under this name.

    sys.exit(diffusers_pipelines.main())
