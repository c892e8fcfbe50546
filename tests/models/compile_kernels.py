"""Compiles the decoding kernels for real GPUs, which Triton does with none present, and prints what it made."""

import json

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from worldloop.models.decode_kernel import attend_split, constants, join_splits

# Qwen2.5-VL-3B's heads, and the widest that a model has: Gemma 4's.
SHAPES = [("bf16", 2, 8, 128), ("bf16", 2, 4, 512)]

made = []
for architecture in (80, 90):
    for dtype, heads, group, size in SHAPES:
        types = dict.fromkeys(("queries", "keys", "values", "output"), f"*{dtype}")
        types |= {"table": "*i32", "lanes": "*i64", "lengths": "*i64", "partial": "*fp32", "scale": "fp32"}
        for kernel, fixed in zip((attend_split, join_splits), constants(heads, group, size, 2), strict=True):
            signature = {name: "constexpr" if name in fixed else types.get(name, "i32") for name in kernel.arg_names}
            target = GPUTarget("cuda", architecture, 32)
            binary = triton.compile(ASTSource(kernel, signature, fixed), target, {"num_stages": 2})
            made.append([f"sm_{architecture}" in binary.asm["ptx"], len(binary.asm["cubin"]), binary.metadata.shared])
print(json.dumps(made))
