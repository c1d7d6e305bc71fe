"""Compile our kernels for a GPU that needn't be present, and print what they use as JSON lines.

python -m tests.kernels.cross_compile hopper|portable sm_80|sm_90|sm_100|gfx942
"""

import json
import re
import subprocess
import sys
import tempfile
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from ringlet.kernels.call import Call
from ringlet.kernels.dropout import Dropout
from ringlet.kernels.sizes import sizes_of
from ringlet.packing import Packing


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


def hopper_kernels():
    from ringlet.kernels.eight_bit import fused
    from ringlet.kernels.hopper.host import binaries
    from ringlet.kernels.hopper.host.backward import variant_for
    from ringlet.kernels.hopper.host.forward import tiling_for
    from ringlet.kernels.hopper.walk import Variant

    bf16, fp16, fp32 = torch.bfloat16, torch.float16, torch.float32
    sizes = sizes_of(*[(1, 8192, 1, 64)] * 2, Call(scale=1.0), by_keys=False)
    options = dict.fromkeys(["packed", "key_mask", "softcap", "dropout"], True)
    for dtypes, width, fields in [
        ((bf16, bf16), 128, {"plain": True}),
        ((fp16, fp16), 64, {}),
        ((bf16, fp32), 256, options | {"merges_lse": True, "merges_out": True}),
        ((torch.float8_e4m3fn, bf16), 128, {"plain": True, "fp8": True}),
        ((torch.int8, bf16), 128, {"int8": True}),
    ]:
        tiling = tiling_for(width, sizes, "dropout" in fields, dtypes[0].itemsize == 1)
        variant = Variant(width, *tiling, **fields)
        yield variant, binaries.forward(0, *dtypes, variant)
    for width, call, by_keys in [
        (128, Call(scale=1.0), True),
        (64, everything(), True),
        (256, everything(), False),
    ]:
        variant = variant_for(width, call, by_keys)
        yield variant, binaries.backward(0, bf16, bf16, variant)
    yield "before_backward", binaries.before_backward(0, bf16, 128, True)
    yield "finish_dq", binaries.finish_dq(0, bf16, 128)
    yield "merge_splits", binaries.merge_splits(0, bf16, 128, 16)
    yield "list_key_runs", binaries.list_key_runs(0, 128)
    yield "packed_bounds", binaries.packed_bounds(0, torch.int32, torch.int64, 2, 3)
    x, code, factors = (torch.empty(1, 1, 1, 128, dtype=d) for d in (bf16, torch.int8, fp32))
    keys = x, x.stride(), x, factors > 0, code, 3, 3, 3, 3, "k", True, 128, 128, 128
    yield "encode_rows", fused.encode_rows.warmup(*keys, grid=(1,), num_warps=8, num_stages=2)
    values = code, x.stride(), factors, (3, 3, 3), x, 3, 3, 3, 128, 128, 32, True
    yield "scale_rows", fused.scale_rows.warmup(*values, grid=(1,))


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
        (torch.bfloat16, 512, Call(scale=1.0), [2]),
    ]:
        for index in passes:
            yield (dtype, size, index), portable_kernel(index, dtype, size, call)
    yield "norm_and_rotate", rotary_kernel()


def rotary_kernel():
    from ringlet.kernels import rotary

    x, angles = torch.empty(1, 2, 4, 6, 128, dtype=torch.bfloat16), torch.empty(2, 128)
    operands = [
        rotary.Operand(x, x, weight, 1e-6, x) for weight in (x[0, 0, 0, 0], x[0, 0, 0, 0], None)
    ]
    with mock.patch.object(rotary, "norm_and_rotate") as launches:
        rotary.rotate(operands, angles, angles)
    values, options = launches.__getitem__.return_value.call_args
    return rotary.norm_and_rotate.warmup(*values, grid=(1,), **options)


def usage(kernel):
    binary = kernel.asm.get("cubin") or kernel.asm["hsaco"]
    found = {"bytes": len(binary), "shared": kernel.metadata.shared}
    if "cubin" in kernel.asm:
        with tempfile.NamedTemporaryFile() as file:
            file.write(binary)
            file.flush()
            dump = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
            report = subprocess.run(dump, capture_output=True, text=True).stdout
            code = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", file.name])
        barriers = re.findall(rb"SYNCS\.EXCH\.64 \w+, \[\w+(?:\+(\w+))?\]", code)
        found["barriers"] = sorted(int(offset or b"0", 16) for offset in barriers)
        found |= {name.lower(): int(n) for name, n in re.findall(r"(REG|STACK):(\d+)", report)}
    return found


if __name__ == "__main__":
    family, target = sys.argv[1:]
    triton.runtime.driver.set_active(AbsentGpu(target))
    for variant, kernel in {"hopper": hopper_kernels, "portable": portable_kernels}[family]():
        print(json.dumps({"variant": str(variant), **usage(kernel)}), flush=True)
