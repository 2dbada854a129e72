"""Each device's recurrent layers, step by step, against transformers' code on whole sequences."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers.models.qwen3_next.modeling_qwen3_next import torch_recurrent_gated_delta_rule

from corellm.core.execution.cache_pool import CachePool
from corellm.core.scheduling.geometry import CacheGeometry
from corellm.kernels import kernels_for
from corellm.kernels.batch import Batch
from corellm.kernels.reference import HeadNorms, Kernels
from corellm.layers import GatedDeltaRule, LayerContext, ShortConvolution

ON_GPU = torch.cuda.is_available()
TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 4e-2}
pytestmark = [
    pytest.mark.filterwarnings("ignore:::triton"),
    pytest.mark.usefixtures("boolean_masks"),
]
KINDS = [("torch", torch.float32), ("native", torch.float32), ("native", torch.bfloat16)]
KINDS += [pytest.param(("triton", torch.float32), marks=[pytest.mark.gpu] if ON_GPU else [])]
KINDS += [pytest.param(("triton", torch.bfloat16), marks=pytest.mark.gpu)]
DRAFTS, LENGTH = 3, 152 if ON_GPU else 52  # Chunks of 16-bit values are longer.


@pytest.fixture(params=KINDS, ids=str)
def context(request):
    torch.manual_seed(0)
    kind, dtype = request.param
    device = torch.device("cuda" if kind == "triton" and ON_GPU else "cpu")
    context = LayerContext(device, dtype, 128, max_drafts=DRAFTS)
    if kind == "triton":
        context._kernels = pytest.importorskip("corellm.kernels.cuda").CudaKernels()
    else:
        context._kernels = Kernels() if kind == "torch" else kernels_for(device, dtype)
    return context


def run_in_steps(layer, context, inputs, call):
    """Run [requests, LENGTH, width] in chunks, then with drafts of which only some are right."""
    pool, draw = CachePool(nn.ModuleList([layer]), context, 16), random.Random(0)
    pool.allocate(CacheGeometry(16, num_blocks=len(inputs) * pool.blocks_per_state))
    pool.memory.fill_(255)  # NaN in every type
    pool.copy_states((row + 1, None) for row in range(len(inputs)))
    prompts = [LENGTH - 8, DRAFTS + 1, 21][: len(inputs)]
    starts, absorbed, results = [0] * len(inputs), [0] * len(inputs), [[] for _ in inputs]
    while live := [row for row, start in enumerate(starts) if start < LENGTH - DRAFTS]:
        columns, parts, kept = [], [], []
        for row in live:
            start, known = starts[row], max(prompts[row], starts[row] + 1)
            if known - start > 1:
                count = right = min(known - start, LENGTH - 16)
            else:
                count = draw.randint(1, DRAFTS + 1)
                right = draw.choice([1, count, count, draw.randint(1, count)])
            parts.append(inputs[row, start : start + count].clone())
            parts[-1][right:] = 9.0
            columns += [
                (p, row, row + 1, known, absorbed[row]) for p in range(start, start + count)
            ]
            starts[row], absorbed[row] = start + right, min(known, start + count)
            kept.append(right)
        counts = [len(part) for part in parts]
        padding = 0 if context._kernels.__module__.endswith("native") else 2
        columns += [(127, len(inputs), 0, 200, 127)] * padding
        positions, slots, rows, *lengths = torch.tensor(columns).T.contiguous().to(context.device)
        table = torch.zeros(len(inputs) + 1, 1, dtype=torch.int32, device=context.device)
        batch = Batch(positions, slots, rows, table, 16, np.array(counts))
        batch.num_known, batch.num_absorbed = lengths
        y = call(F.pad(torch.cat(parts), (0, 0, 0, padding)).to(context.device), batch).cpu()
        assert y.isfinite().all()
        for row, own, right in zip(live, y[: sum(counts)].split(counts), kept, strict=True):
            results[row] += own[:right]
    return torch.stack([torch.stack(own[: LENGTH - DRAFTS]) for own in results]).float()


def assert_close(found, expected, context):
    tolerance = TOLERANCE[context.dtype]
    torch.testing.assert_close(found, expected[:, : found.shape[1]], atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(("channels", "width", "silu"), [(1100, 4, True), (21, 3, False)])
def test_the_convolution(context, channels, width, silu):
    layer = ShortConvolution(context, [channels - 5, 5], width, silu=silu)
    weight = torch.randn(channels, 1, width).to(context.dtype)
    for part in layer.stored_tensors("conv"):
        part.load(weight)
    inputs = torch.randn(2, LENGTH, channels + 3).to(context.dtype)
    found = run_in_steps(layer, context, inputs, lambda x, batch: layer(x[:, 3:], batch))
    padded = F.pad(inputs[..., 3:].mT.float(), (width - 1, 0))
    expected = F.conv1d(padded, weight.float(), groups=channels).mT
    assert_close(found, F.silu(expected) if silu else expected, context)


SHAPES = [(1, 2, 12, 40)] + [(16, 32, 128, 128)] * ON_GPU


@pytest.mark.parametrize("repeats", [False, True])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_gated_delta_rule(context, shape, repeats):
    key_heads, heads, key_dim, value_dim = shape
    layer = GatedDeltaRule(context, *shape)
    log_rates, biases = torch.linspace(-6, -1, heads), torch.randn(heads)
    layer.A_log.copy_(log_rates), layer.dt_bias.copy_(biases)
    sizes = [key_heads * key_dim] * 2 + [heads * value_dim, heads, heads]
    inputs = torch.randn(1 if repeats else 3, LENGTH, sum(sizes)).to(context.dtype)
    query, key, value, b, a = inputs.split(sizes, dim=2)
    if repeats:  # One key, written at full strength, is the hardest case for chunks.
        key.copy_(key[:, :1].clone()), b.fill_(8)
    found = run_in_steps(
        layer,
        context,
        inputs,
        lambda x, batch: layer(x[:, : -2 * heads], x[:, -2 * heads :], batch),
    )
    query, key = (
        x.float().unflatten(2, (key_heads, -1)).repeat_interleave(heads // key_heads, 2)
        for x in (query, key)
    )
    expected, _ = torch_recurrent_gated_delta_rule(
        query,
        key,
        value.float().unflatten(2, (heads, -1)),
        g=-log_rates.exp() * F.softplus(a.float() + biases),
        beta=b.float().sigmoid(),
        initial_state=None,
        output_final_state=False,
        use_qk_l2norm_in_kernel=True,
    )
    assert_close(found, expected.flatten(2), context)


def test_a_nan_stays_in_its_request_of_a_shared_chunk(context):
    layer, device = GatedDeltaRule(context, 1, 2, 16, 16), context.device
    layer.A_log.fill_(-2), layer.dt_bias.zero_()
    pool = CachePool(nn.ModuleList([layer]), context, 16)
    pool.allocate(CacheGeometry(16, num_blocks=2 * pool.blocks_per_state))
    slots, positions = torch.arange(20, device=device) // 10, torch.arange(20, device=device) % 10
    table = torch.zeros(3, 1, dtype=torch.int32, device=device)
    batch = Batch(positions, slots, slots + 1, table, 16, np.array([10, 10]))
    batch.num_known, batch.num_absorbed = slots * 0 + 10, slots * 0
    x, results = torch.randn(20, 68).to(device, context.dtype), []
    for value in (1.0, torch.nan):
        x[3] = value
        pool.copy_states([(1, None), (2, None)])
        results.append(layer(x[:, :64], x[:, 64:], batch))
    assert results[1][3:10].isnan().all()
    assert results[1][10:].equal(results[0][10:])


def test_a_gated_norm(context):
    both, gain = torch.randn(5, 2, 18, 12).to(context.device, context.dtype), torch.randn(12)
    x, gate = both.flatten(2).unbind(1)
    found = context._kernels.gated_norm(x, gate, gain.to(x), 0.1)
    expected = F.rms_norm(both[:, 0].float(), [12], gain.to(x).float(), 0.1).flatten(1)
    assert_close(found.float(), expected * F.silu(gate.float()), context)


def test_a_partial_rotation_and_a_zero_centered_norm(context):
    def normal(*shape):
        return torch.randn(shape).to(context.device, context.dtype)

    ids, kernels = torch.arange(5, device=context.device), context._kernels
    batch = Batch(ids, ids * 0, ids, ids.int()[None], 8, np.array([5]))
    qkv, gain, angles = normal(5, 4, 44), normal(44), normal(5, 3).float()
    cache = normal(1, 2, 1, 8, 44).permute(1, 2, 0, 3, 4)
    both = F.rms_norm(qkv[:, :3].float(), [44], gain.float(), 0.1)
    turned = torch.complex(both[..., :3], both[..., 3:6]) * (1j * angles[:, None]).exp()
    expected = torch.cat([turned.real, turned.imag, both[..., 6:]], dim=2)
    table, norms = torch.cat([angles.cos(), angles.sin()], 1), HeadNorms(gain, gain, 0.1)
    query = kernels.rotate_and_cache(qkv.clone(), cache, batch, table, norms)
    assert_close(torch.cat([query, cache[0, 0, 0, :5, None]], 1).float(), expected, context)
    assert cache[1, 0, 0, :5].equal(qkv[:, 3])
    expected = F.rms_norm(qkv.float(), [44], 1 + gain.float(), 0.1)
    assert_close(kernels.rms_norm(qkv, gain, 0.1, 1.0).float(), expected, context)
