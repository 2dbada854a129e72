"""Compiles every Triton kernel for a GPU that is not here: `python compile_kernels.py 89`.

The product's own functions are called on the CPU, and each launch compiles in place of running. The
output is JSON: the most shared memory that each kernel takes, or null if nothing launched it.
"""

import importlib.metadata
import importlib.util
import json
import re
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import triton
from torch import nn
from triton.backends.compiler import GPUTarget

from corellm.kernels import gpu
from corellm.kernels.batch import Batch
from corellm.kernels.cuda import CudaKernels, InvariantCudaKernels
from corellm.kernels.experts import Choice
from corellm.kernels.recurrent import DeltaRule
from corellm.kernels.reference import HeadNorms
from corellm.kernels.sampling import OPTIONS, Draws
from corellm.layers import ColumnLinear, Embedding, LayerContext
from corellm_guided._kernel import mask_logits
from corellm_lora import _triton_ops as lora
from corellm_lora._store import Store
from corellm_lora._targets import find_targets
from corellm_multimodal import _kernels as encoder
from corellm_quantization._kernels import cuda as quantized_kernels
from corellm_quantization._layout import Code, Packed

BF16, FP32, E4M3 = torch.bfloat16, torch.float32, torch.float8_e4m3fn
HOPPER_ONLY = {"_gated_product", "_attend_prompts"}


class AbsentGpu:
    """As much of a Triton driver as compiling needs."""

    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = self.get_current_stream = lambda *_: 0


def all_kernels(capability):
    """The names of the Triton functions that the product's source launches on a grid."""
    packages = [name for name in sys.modules if re.fullmatch(r"corellm(_\w+)?", name)]
    installed = importlib.metadata.entry_points(group="corellm")
    names = {*packages, *(entry.module.partition(".")[0] for entry in installed)}
    folders = [Path(importlib.util.find_spec(name).origin).parent for name in names]
    source = "".join(path.read_text() for folder in folders for path in folder.rglob("*.py"))
    defined = re.findall(r"@(?:triton|gluon)\.jit.*?\ndef (\w+)\(", source, re.S)
    launched = {name for name in defined if re.search(rf"\b{name}\[", source)}
    return launched if capability == 90 else launched - HOPPER_ONLY


def attention(kernels, dtype, dim, *extras, cached=None):
    ids = torch.zeros(64, dtype=torch.int64)
    batch = Batch(ids, ids, ids, torch.zeros(2, 16, dtype=torch.int32), 16, np.array([64]))
    cache = torch.empty(4, 2, 2, 16, dim, dtype=cached or dtype).permute(1, 2, 0, 3, 4)
    qkv, gain = torch.empty(64, 12, dim, dtype=dtype), torch.empty(dim, dtype=dtype)
    tiles = kernels.tiler(cache, 4, 64, 1).view(torch.zeros(9999, dtype=torch.int64), 64, True)
    batch = replace(batch, tiles=tiles)
    norms = HeadNorms(gain, gain, 1e-6)
    query = kernels.rotate_and_cache(qkv, cache, batch, torch.empty(16, 128), norms)
    kernels.attend(query, cache, batch, 0.1, *extras)
    kernels.attend_packed(qkv, 2, batch, 0.1)


def products(kernels, dtype, rows):
    x, weight = torch.empty(rows, 1024, dtype=dtype), torch.empty(1024, 1024, dtype=dtype)
    kernels.project(x, weight, None, (weight[0], 1e-6), "silu")
    kernels.gate(x, "silu")


def recurrent(kernels, dtype):
    ids = torch.zeros(64, dtype=torch.int64)
    batch = Batch(ids, ids, ids, torch.zeros(2, 1, dtype=torch.int32), 16, np.array([64]))
    batch.num_known = batch.num_absorbed = ids
    x, ring = torch.empty(64, 1024, dtype=dtype), torch.empty(2, 15, 1024, dtype=dtype)
    rule = DeltaRule(torch.empty(2, 4, 128, 128), ring, torch.empty(4), torch.empty(4), 2)
    kernels.gated_delta(kernels.convolve(x, x[:4], ring, batch, True), x[:, :8], rule, batch)
    kernels.rms_norm(x, x[0], 1e-6, 1.0)
    kernels.gated_norm(x, x, x[0, :128], 1e-6)


def latents(kernels, dtype):
    ids = torch.zeros(64, dtype=torch.int64)
    batch = Batch(ids, ids, ids, torch.zeros(2, 16, dtype=torch.int32), 16, np.array([64]))
    query = torch.empty(64, 128, 576, dtype=dtype)
    kernels.attend_latents(query, query[:, :16], batch, 0.1, 512)


def sampling(kernels):
    logits, ids = torch.empty(1, 151936), torch.zeros(1, dtype=torch.int64)
    table = torch.zeros(1, OPTIONS.itemsize // 4, dtype=torch.int32)
    kernels.penalize(logits, Draws(table, ids, ids), table)
    kernels.score(logits, kernels.sample(logits, Draws(table, ids, ids), 151669), 5, None)
    mask_logits(logits, table, ids, 32)


def adapters(dtype, rows):
    context = LayerContext(torch.device("cpu"), dtype, 16)
    layers = nn.ModuleList([ColumnLinear(context, 512, 512), Embedding(context, 512, 512)])
    targets, ids = find_targets(layers), torch.zeros(rows, dtype=torch.int64)
    store, y = Store(targets, 2, 64, context.device, dtype), torch.empty(rows, 512, dtype=dtype)
    for target in targets:
        lora.Adapt(store, [target])(ids if target.is_embedding else y, y, lora.group(store, ids))


def experts(kernels, dtype, tokens):
    logits, bias = torch.empty(tokens, 64), torch.empty(64)
    chosen, weights = kernels.choose(logits, Choice(8, True, True, 2.5, 8, 4), bias)
    x, weight = torch.empty(tokens, 512, dtype=dtype), torch.empty(64 * 1024, 512, dtype=dtype)
    routes = kernels.routes(chosen.flatten(), 64)
    kernels.combine(x, kernels.routed_product(x, weight, routes, "silu"), weights, routes)
    return x, routes


def packed(code, group):
    rows, groups = 1024, 1024 // group
    codes = torch.empty(rows, 1024 // code.per_byte, dtype=torch.uint8)
    words = codes.view(torch.int16) if code.per_byte == 2 else codes
    if code == Code.TABLE4:
        tables = torch.randn(16), torch.empty(256), torch.empty(rows)
        return Packed(code, group, words, codes[:, :groups], None, *tables)
    zeros = torch.empty(rows, groups) if code == Code.INT4 else None
    return Packed(code, group, words, torch.empty(rows, groups), zeros)


def quantized(kernels, capability):
    """Each kind of code takes another shape of tile, since every launch is slow to compile."""
    for code, group, rows in [
        *((Code.INT4, 128, 8), (Code.TABLE4, 16, 64), (Code.TABLE4, 16, 700)),
        *((Code.INT8, 512, 200), (Code.FP8, 128, 200)),
    ]:
        rounds = code != Code.FP8 or capability >= 89
        product = quantized_kernels.CudaProduct(packed(code, group), BF16, False, rounds)
        x = torch.empty(rows, 1024, dtype=BF16)
        product.run(x[:1], x[:1], None, None, gated=True, adds=False)
        product.run(x, x, x[0], None, gated=False, adds=True)
    product.dequantize()
    for tokens in (1, 128, 1024):
        product.run_routed(*experts(kernels, BF16, tokens), gated=True)


def main(capability):
    shared, run = dict.fromkeys(all_kernels(capability)), triton.JITFunction.run

    def compile_only(kernel, *arguments, **options):
        for parameter, value in zip(kernel.params, arguments, strict=False):
            assert value is not None or parameter.annotation_type == "", parameter.name
        compiled = run(kernel, *arguments, **options | {"warmup": True})
        shared[kernel.__name__] = max(shared[kernel.__name__] or 0, compiled.metadata.shared)

    triton.runtime.driver.set_active(AbsentGpu(capability))
    triton.JITFunction.run = compile_only
    gpu.describe = quantized_kernels.describe = lambda device: gpu.Gpu(132, capability // 10)
    fastest, invariant = CudaKernels(), InvariantCudaKernels()
    attention(fastest, BF16, 128, None)
    attention(fastest, BF16, 256, 512, 30.0, torch.empty(8))
    attention(fastest, FP32, 256, None)
    attention(invariant, BF16, 128, None)
    attention(fastest, BF16, 256, None)
    for rows in (1, 8, 8192):
        products(fastest, BF16, rows)
        products(invariant, BF16, rows)
    products(invariant, FP32, 8)
    attention(fastest, BF16, 128, None, cached=E4M3 if capability >= 89 else torch.float8_e5m2)
    experts(fastest, FP32, 1024)
    quantized(fastest, capability)
    sampling(fastest)
    recurrent(fastest, BF16)
    latents(fastest, BF16)
    encoder.turn(torch.empty(1, 4, 3, 16, 80, dtype=BF16), torch.empty(4, 80))
    for dtype, rows in [(BF16, 8), (BF16, 1024), (FP32, 8)]:
        adapters(dtype, rows)
    print(json.dumps(shared))


if __name__ == "__main__":
    main(int(sys.argv[1]))
