"""Compile our kernels for a GPU that needn't be present, and print what they use as JSON lines.

python -m tests.kernels.cross_compile hopper|portable sm_80|sm_90|sm_100|gfx942
"""

import gc
import json
import re
import subprocess
import sys
import tempfile
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from ringlet.kernels.common.call import Call
from ringlet.kernels.common.dropout import Dropout
from ringlet.masks import router
from ringlet.masks.block_sparse import BlockSparseMask, PartialBlocks
from ringlet.masks.varlen import Packing


class AbsentGpu:
    def __init__(self, name):
        nvidia = name.startswith("sm_")
        self.target = GPUTarget("cuda", int(name[3:]), 32) if nvidia else GPUTarget("hip", name, 64)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def everything(**more):
    cuts = torch.tensor([0, 256])
    return Call(
        scale=1.0,
        softcap=1.0,
        key_mask=torch.empty(1, 256, dtype=torch.bool),
        packing=Packing(cuts, cuts, None, 0),
        dropout=Dropout(torch.tensor([0]), 3),
        **more,
    )


def with_partial_blocks():
    places = torch.empty(1, 1, 2, 2, dtype=torch.int32)
    partial = PartialBlocks(places, torch.empty(2, 1, 1, 128, 128, dtype=torch.bool))
    return Call(scale=1.0, block_mask=BlockSparseMask(places > 0), partial_blocks=partial)


def hopper_kernels():
    from ringlet.kernels.hopper.host import binaries
    from ringlet.kernels.hopper.host.tiling import backward_variants, forward_variant, plain_variant
    from ringlet.kernels.hopper.linear_schedule import Tiling
    from ringlet.quantization import kernels

    bf16, fp16, fp32, fp8 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn
    options = dict.fromkeys(["packed", "key_mask", "softcap", "dropout"], True)
    for dtypes, widths, fields in [
        ((bf16, bf16), (80, 80), {"plain": True}),
        ((fp16, fp16), (64, 64), {"bias": "full"}),
        ((bf16, fp32), (256, 256), options | {"merges_lse": True, "merges_out": True}),
        ((fp8, bf16), (128, 128), {"plain": True, "fp8": True}),
        ((fp8, fp32), (64, 64), {"fp8": True, "fp8_values": True}),
        ((torch.int8, bf16), (128, 128), {"int8": True}),
        ((bf16, bf16), (192, 128), {"block_mask": True, "mask_mod": True, "key_mask": True}),
    ]:
        variant = forward_variant(widths, 8192, 8192, None, **fields)
        yield variant, binaries.forward(0, *dtypes, variant).compile()
    variant = plain_variant(forward_variant((64, 64), 1, 8192, None), Call(scale=1.0), 512, 132)
    yield variant, binaries.forward(0, bf16, bf16, variant).compile()
    for widths, call in [
        ((192, 128), Call(scale=1.0)),
        ((64, 64), everything(mask=torch.empty(1, 1, 1, 1, dtype=torch.bool))),
        ((256, 256), everything()),
    ]:
        variant = backward_variants(widths, call)[-1]
        yield variant, binaries.backward(0, bf16, bf16, variant).compile()
    yield (tiling := Tiling(3, 3, 64, 4)), binaries.linears(0, bf16, tiling).compile()
    yield "clear_semaphores", binaries.clear_semaphores(0).compile()
    yield "backward_preprocess", binaries.backward_preprocess(0, bf16, 128, 80).compile()
    yield "backward_postprocess", binaries.backward_postprocess(0, bf16, 80).compile()
    yield "combine_splits", binaries.combine_splits(0, bf16, 128, 16).compile()
    yield "list_key_runs", binaries.list_key_runs(0, 128).compile()
    yield "packed_bounds", binaries.packed_bounds(0, torch.int32, torch.int64, 2, 3).compile()
    x, code, factors = (torch.empty(1, 1, 1, 128, dtype=d) for d in (bf16, torch.int8, fp32))
    keys = x, x.stride(), x, factors > 0, code, 3, 3, 3, 3, "k", True, 128, 128, 128
    yield "quantize_rows", kernels.quantize_rows.warmup(*keys, grid=(1,), num_warps=8, num_stages=2)
    values = code, x.stride(), factors, (3, 3, 3), x, 3, 3, 3, 128, 128, 32, True
    yield "descale_rows", kernels.descale_rows.warmup(*values, grid=(1,))
    yield from summary_kernels()
    yield "gelu_and_quantize", fused_gelu_kernel()


def portable_kernel(index, dtype, size, call, tiling=None):
    from ringlet.kernels.portable import launch

    x = torch.empty(1, 256, 2, size, dtype=dtype)
    strided, lse = launch.Strided(x, x.stride()), torch.empty(1)
    tensors = launch.Tensors(*[strided] * 4, lse, lse, *[strided] * 4)
    tiling = tiling or launch.tiling_for(index, tensors, call)
    _, values = launch.arguments(index, tensors, call, tiling)
    options = {"grid": (1,), "num_warps": tiling.warps, "num_stages": tiling.stages}
    return launch.portable_attention.warmup(*values, **options)


def portable_kernels():
    mask = torch.empty(1, 1, 1, 256)
    for dtype, size, call, passes in [
        (torch.bfloat16, 128, Call(scale=1.0), [0]),
        (torch.float16, 40, everything(mask=mask, mask_grad=mask), [0, 1, 2]),
        (torch.float32, 32, Call(scale=1.0, mask=mask > 0), [1]),
        (torch.bfloat16, 512, with_partial_blocks(), [2]),
    ]:
        for index in passes:
            yield (dtype, size, index), portable_kernel(index, dtype, size, call)
    yield "norm_and_rope", fused_rope_kernel()


def summary_kernels():
    from ringlet.kernels.summaries import choosing
    from ringlet.kernels.summaries import triton_kernels as kernels

    x, lse = torch.empty(1, 128, 2, 128, dtype=torch.bfloat16), torch.empty(1, 2, 128)
    sums, table = torch.empty(1, 1, 2, 256, dtype=torch.float64), lse[:, :, None] > 0
    merged = x, 0, (x, x, lse), table, 1.0, None, x, lse
    for name, launch, arguments in [
        ("sum_blocks", kernels.block_sums, (x, 0, lse[:, 0] > 0, sums)),
        ("attend_to_summaries", kernels.merge_summaries, merged),
    ]:
        with mock.patch.object(kernels, name) as launches:
            launch(*arguments)
        yield name, compiled_as(launches, getattr(kernels, name))
    ends = torch.tensor([0, 128])
    rule = router.Rule(0.5, (), 128, 128, Packing(ends, ends, None, 0))
    given = [sums, sums, sums[..., :128]], lse[:, 0] > 0, 1.0, x.dtype, rule, [range(1)]
    launches = dict.fromkeys(["describe_blocks", "choose_blocks"], mock.DEFAULT)
    with mock.patch.multiple(choosing, **launches) as launches:
        choosing.summarize_and_choose(*given)
    for name, launch in launches.items():
        yield name, compiled_as(launch, getattr(choosing, name))


def fused_rope_kernel():
    from ringlet.diffusers.flux import rope_kernel

    x, angles = torch.empty(1, 2, 4, 6, 128, dtype=torch.bfloat16), torch.empty(2, 128)
    operands = [
        rope_kernel.Operand(x, x, weight, 1e-6, x)
        for weight in (x[0, 0, 0, 0], x[0, 0, 0, 0], None)
    ]
    with mock.patch.object(rope_kernel, "norm_and_rope") as launches:
        rope_kernel.apply_rope(operands, angles, angles)
    return compiled_as(launches, rope_kernel.norm_and_rope)


def fused_gelu_kernel():
    from ringlet.compiler import fp8_kernel

    front, x = (torch.empty(2, width, dtype=torch.bfloat16) for width in (3072, 12288))
    values = torch.empty(2, 15360, dtype=torch.float8_e4m3fn)
    with mock.patch.object(fp8_kernel, "gelu_and_quantize") as launches:
        fp8_kernel.launch(front, x, 1e-12, values, torch.empty(2, 1))
    return compiled_as(launches, fp8_kernel.gelu_and_quantize)


def compiled_as(launches, kernel):
    """With the arguments that a mock of it was launched with."""
    values, options = launches.__getitem__.return_value.call_args
    return kernel.warmup(*values, grid=(1,), **options)


def barriers_and_waits(cubin):
    """The barriers' offsets in shared memory. Disassembling takes about a second.

    If it runs out of registers, ptxas waits for each wgmma alone, and only its log says so.
    """
    code = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", cubin])
    offsets = re.findall(rb"SYNCS\.EXCH\.64 \w+, \[\w+(?:\+(\w+))?\]", code)
    waits, wgmmas = code.count(b"WARPGROUP.DEPBAR"), code.count(b"GMMA.")
    barriers = sorted(int(offset or b"0", 16) for offset in offsets)
    return {"barriers": barriers, "is_serialized": waits >= wgmmas}


def usage(kernel, with_barriers):
    binary = kernel.asm.get("cubin") or kernel.asm["hsaco"]
    assembly = kernel.asm.get("ptx") or kernel.asm["amdgcn"]
    found = {
        "shared": kernel.metadata.shared,
        "target": re.search(r"sm_\d+|gfx\d+", assembly).group(),
        "uses_tensor_cores": bool(re.search(r"mma[._]|v_mfma", assembly)),
    }
    if "cubin" in kernel.asm:
        with tempfile.NamedTemporaryFile() as file:
            file.write(binary)
            file.flush()
            dump = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
            report = subprocess.run(dump, capture_output=True, text=True).stdout
            if with_barriers:
                found |= barriers_and_waits(file.name)
        found |= {name.lower(): int(n) for name, n in re.findall(r"(REG|STACK):(\d+)", report)}
    return found


if __name__ == "__main__":
    family, target = sys.argv[1:]
    gc.freeze()  # Each full collection would visit all of torch's objects.
    triton.runtime.driver.set_active(AbsentGpu(target))
    for variant, kernel in {"hopper": hopper_kernels, "portable": portable_kernels}[family]():
        found = usage(kernel, with_barriers=str(variant).startswith(("Variant", "Tiling")))
        print(json.dumps({"variant": str(variant), **found}), flush=True)
