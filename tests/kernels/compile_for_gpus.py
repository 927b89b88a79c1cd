"""Compile the sampler's kernels, as their callers launch them, and print each one's use of registers and memory."""

import itertools
import json
import re
import subprocess
import sys
import tempfile
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction, mangle_type

from common.fast.triton import paged, pointwise

# Query heads, key heads, key size, value size, and the options of attention.
SHAPES = {
    "qwen2.5-0.5b": (14, 2, 64, 64, {}),
    "qwen3": (16, 8, 128, 128, {}),
    "gemma2": (8, 4, 256, 256, {"cap": 50.0, "window": 4096}),
    "gemma4": (32, 4, 512, 512, {}),
    "gpt-oss": (64, 8, 64, 64, {"window": 128, "sinks": torch.zeros(64)}),
    "deepseek": (16, 16, 192, 128, {}),
}


def build(kernel, *inputs, grid, warmup, num_warps=4, num_stages=3, **named):
    types, constants, attributes = {}, {}, {}
    values = dict(zip(kernel.arg_names, inputs, strict=False)) | named
    for i, parameter in enumerate(kernel.params):
        value = values[parameter.name]
        constant = parameter.is_constexpr or value is None
        types[parameter.name] = "constexpr" if constant else mangle_type(value)
        if constant:
            constants[parameter.name] = value
        elif torch.is_tensor(value) or (type(value) is int and value % 16 == 0 and not parameter.do_not_specialize):
            attributes[(i,)] = [["tt.divisibility", 16]]
    source = triton.compiler.ASTSource(kernel, types, constants, attributes)
    launch = {"num_warps": num_warps, "num_stages": num_stages}
    built = triton.compile(source, target=GPUTarget("cuda", int(sys.argv[1]), 32), options=launch)
    with tempfile.NamedTemporaryFile() as file:
        file.write(built.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, spilled = (int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("REG", "STACK"))
    figures = {"registers": registers, "spilled": spilled, "shared": built.metadata.shared}
    figures["pipelined"] = "cp.async" in built.asm["ptx"]
    print(json.dumps({"kernel": kernel.__name__, "case": case} | figures))


with patch.object(JITFunction, "run", build), patch.object(paged, "_wanted_programs", lambda device: 1056):
    for (name, (queries, heads, dk, dv, options)), dtype in itertools.product(SHAPES.items(), sys.argv[2:]):
        case, dtype = f"{name} {dtype}", getattr(torch, dtype)
        q, k, v = (torch.zeros(8, n, d, dtype=dtype) for n, d in ((queries, dk), (heads, dk), (heads, dv)))
        paged.attend(q, k, v, k, v, torch.zeros(1, dtype=torch.long), 0.1, **options)
    case, x = "bfloat16", torch.zeros(8, 14, 1, 64, dtype=torch.bfloat16)
    pointwise.rms_norm(x.new_zeros(8, 8192), x.new_zeros(8192), 1e-6, 0)
    pointwise.rotary(x, x[:, :2], x[:, 0], x[:, 0])
    pointwise.gate(x, x)
