"""A Gradio page that draws on all GPUs. It needs `pip install gradio`.

python examples/web_page.py [MODEL]
"""

import argparse

import gradio
import torch

import ringlet

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="ringlet:shapes")
parser.add_argument("--ranks", type=int, help="Default: one for each GPU.")
args = parser.parse_args()

has_gpu = torch.cuda.is_available()
config = args.ranks and ringlet.ContextParallelConfig(ulysses_degree=args.ranks)
pipe = ringlet.launch(args.model, config, torch_dtype=torch.bfloat16 if has_gpu else torch.float32)
if has_gpu:
    ringlet.compile(pipe)


def draw(prompt, size, steps, seed, progress=gradio.Progress(track_tqdm=True)):  # noqa: B008
    try:
        return pipe(
            prompt=prompt,
            height=size,
            width=size,
            num_inference_steps=steps,
            generator=torch.Generator().manual_seed(seed),
            output_type="pil",
        ).images[0]
    except ValueError as error:  # The ranks live on.
        raise gradio.Error(str(error), print_exception=False) from error


inputs = [
    gradio.Textbox("a red circle", label="Prompt"),
    gradio.Slider(32, 2048, 256, step=16, label="Size"),
    gradio.Slider(1, 50, 12, step=1, label="Steps"),
    gradio.Number(0, precision=0, label="Seed"),
]
page = gradio.Interface(
    draw, inputs, gradio.Image(format="png"), flagging_mode="never", analytics_enabled=False
)
with pipe:
    page.launch()
