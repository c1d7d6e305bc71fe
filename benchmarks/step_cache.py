"""A compiled step of FLUX under the first-block cache, when it is computed and when it is skipped.

python -m benchmarks.step_cache [--ranks N] [--layers N]

It is one rank under Ulysses on torch's fake process group, with no wire time. The time is that of
a pipeline's loop, with the scheduler but without the text encoders and the VAE, over its steps.
"""

import argparse
import functools
import math

import diffusers
import torch

import ringlet
from ringlet.cli.bench.fake_communication import one_rank_of
from ringlet.cli.bench.pipelines import JOBS, build_pipeline, twin
from ringlet.cli.bench.wall_time import race

_STEPS, _ROUNDS = 20, 5
_THRESHOLDS = {"No cache": None, "All computed": -math.inf, "All but the first skipped": math.inf}


@torch.no_grad()
def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--layers", type=int, help="of each kind of block, in place of all")
    options, has_gpu = parser.parse_args(arguments), torch.cuda.is_available()
    name, dtype = ("flux-1024", torch.bfloat16) if has_gpu else ("tiny", torch.float32)
    device = torch.device("cuda" if has_gpu else "cpu")
    stock = build_pipeline(name, device, dtype, options.layers)
    given = JOBS[name].arguments | {"num_inference_steps": _STEPS, "output_type": "latent"}
    text = given.get("max_sequence_length", 512)
    encoded = stock.encode_prompt("A lighthouse", max_sequence_length=text)
    given["prompt_embeds"], given["pooled_prompt_embeds"], _ = encoded
    config, loops = ringlet.ContextParallelConfig(ulysses_degree=options.ranks), {}
    with one_rank_of(config):
        for title, threshold in _THRESHOLDS.items():
            pipeline = twin(stock)
            ringlet.enable_parallelism(pipeline, config)
            if threshold is not None:
                pipeline.transformer.enable_cache(diffusers.FirstBlockCacheConfig(threshold))
            ringlet.compile(pipeline)
            loops[title] = functools.partial(pipeline, **given)
            for _ in range(2):  # A block is captured in its second call.
                if not loops[title]().images.isfinite().all():
                    raise SystemExit(f"{title} gave NaN, so its time would mislead.")
        for title, seconds in race(dict(loops), device, _ROUNDS).items():
            print(f"{title}: {seconds / _STEPS * 1e3:.1f} ms a step")


if __name__ == "__main__":
    main()
