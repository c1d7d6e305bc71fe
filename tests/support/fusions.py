"""Running the graphs that our rewrites make, and seeing what is in them."""

import collections
import contextlib
import functools
from unittest import mock

import torch
from functorch.compile import make_boxed_func
from torch._guards import detect_fake_mode
from torch._inductor.compile_fx import compile_fx
from torch._inductor.fx_passes.post_grad import post_grad_passes, view_to_reshape
from torch._inductor.virtualized import V

from ringlet.compiler import _compiled, fx_nodes
from tests.support.cases import noise
from tests.support.flux import tiny_pipeline


def one_block_of_each(device, dtype):
    model = tiny_pipeline().transformer
    del model.transformer_blocks[1], model.single_transformer_blocks[1]
    with torch.no_grad():
        for n, (name, weight) in enumerate(model.named_parameters()):
            if ".attn.norm_" in name:
                weight += noise(*weight.shape, seed=n) / 2
    return model.to(device, dtype)


def _without_kernels(graph, inputs, **_):
    """Building Inductor's C++ would take most of the time."""
    view_to_reshape(graph)
    with V.set_fake_mode(detect_fake_mode(inputs)):
        post_grad_passes(graph, True)
    return make_boxed_func(graph.forward)


@contextlib.contextmanager
def noting_fusions(device):
    """A list that gains the counts of each graph's ops, after the pass of `ringlet.compile`."""
    seen, real = [], torch.compile

    def noting(rewrite, graph):
        with mock.patch.object(fx_nodes, "suits_gpu_kernels", return_value=True):
            rewrite(graph)
        seen.append(counts := collections.Counter(str(x.target) for x in graph.nodes))
        for op in graph.find_nodes(op="call_function", target=torch.ops.ringlet.rope.default):
            for name, own in zip(("streams", "biases", "norms"), op.args, strict=False):
                counts[name] += sum(x is not None for x in own)

    def compile(forward, dynamic, options):
        ours = functools.partial(noting, options["post_grad_custom_post_pass"])
        # Inductor pads a GEMM if it times that as faster, and a padded one keeps its bias.
        options = options | {"post_grad_custom_post_pass": ours, "shape_padding": False}
        if device == "cuda":
            return real(forward, dynamic=dynamic, options=options)
        settings = {"inner_compile": _without_kernels, "config_patches": options}
        return real(forward, dynamic=dynamic, backend=lambda *x: compile_fx(*x, **settings))

    _compiled.cache_clear()
    try:
        with mock.patch("torch.compile", compile), torch.no_grad():
            yield seen
    finally:
        _compiled.cache_clear()
        torch._dynamo.reset()
