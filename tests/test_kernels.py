"""Each Triton kernel against its torch reference: on a GPU, or else under Triton's interpreter."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from corellm.kernels.batch import Batch
from corellm.kernels.reference import HeadNorms, Kernels
from corellm.kernels.tiles import SharedPrefixes, Tiler, offsets_within

pytest.importorskip("triton")

from corellm.kernels import triton_gate
from corellm.kernels.cuda import CudaKernels, InvariantCudaKernels

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
DTYPES = [torch.float32, torch.bfloat16, torch.float16] if ON_GPU else [torch.float32]
TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
pytestmark = [pytest.mark.gpu] if ON_GPU else [pytest.mark.filterwarnings("ignore:::triton")]
pytestmark.append(pytest.mark.usefixtures("boolean_masks"))
tuned, reference = CudaKernels(), Kernels()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


PRODUCTS = [(1, 38, 1100), (1, 40, 50), (5, 70, 77), (131, 6, 48)]
if ON_GPU:
    PRODUCTS += [
        (1, 4102, 4096),
        (9, 4102, 2056),
        (50, 4090, 520),
        (250, 6002, 200),
        (2051, 300, 72),
    ]


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE).to(dtype)


def assert_close(found, expected):
    tolerance = TOLERANCE[found.dtype]
    torch.testing.assert_close(found.float(), expected.float(), atol=tolerance, rtol=tolerance)


def paged_batch(requests, block_size, shared=0):
    """`requests` are (start, count). Blocks are shuffled, and the first `shared` are common."""
    starts, counts = np.array(requests).T
    width = -(-(starts + counts).max() // block_size)
    is_used = np.arange(width) * block_size < (starts + counts)[:, None]
    table = np.zeros(is_used.shape, np.int32)
    table[is_used] = 1 + np.random.default_rng(0).permutation(is_used.sum())
    table[:, :shared] = table[0, :shared]
    slots = np.repeat(np.arange(len(requests)), counts)
    positions = np.repeat(starts, counts) + offsets_within(counts)
    index = table[slots, positions // block_size] * block_size + positions % block_size
    tensors = (torch.from_numpy(a).to(DEVICE) for a in (positions, slots, index, table))
    return Batch(*tensors, block_size, counts), table, starts


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [64, 577])
def test_norm_and_gate(dtype, width):
    x, weight = normal(5, width, dtype=dtype), normal(width, dtype=dtype)
    assert_close(tuned.rms_norm(x, weight, 1e-5), reference.rms_norm(x.float(), weight, 1e-5))
    x = normal(3, 6 * width, dtype=dtype)
    assert_close(tuned.gate(x, "silu"), reference.gate(x.float(), "silu"))


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_matrix_products(dtype):
    x, weight, residual = (normal(*shape, dtype=dtype) for shape in [(7, 40), (33, 40), (7, 33)])
    product = x.double() @ weight.double().T
    assert_close(tuned.logits(x, weight), product)
    assert_close(tuned.add_product(residual.clone(), x, weight), product + residual)


@pytest.mark.parametrize("dtype", [*DTYPES[:2], torch.float16])
@pytest.mark.parametrize("kernels", [tuned, InvariantCudaKernels()], ids=["fastest", "invariant"])
@pytest.mark.parametrize(("rows", "outputs", "inputs"), PRODUCTS)
def test_fused_products(dtype, kernels, rows, outputs, inputs):
    x, weight = (
        normal(rows, inputs, dtype=dtype),
        normal(outputs, inputs, dtype=dtype) / inputs**0.5,
    )
    bias, gain = normal(outputs, dtype=dtype), 1 + normal(inputs, dtype=dtype) / 4
    norms = [
        (bias, (gain, 1e-5), "silu"),
        (None, (gain, 0.5), None),
        (None, (gain, 0.5), None, 1.0),
    ]
    for options in [*norms, (bias, None, "relu")]:
        wide = [o.float() if torch.is_tensor(o) else o for o in (x, weight, *options)]
        assert_close(kernels.project(x, weight, *options), reference.project(*wide))
    residual, product = normal(rows, outputs, dtype=dtype), x.double() @ weight.double().T
    assert_close(kernels.add_product(residual.clone(), x, weight), product + residual)
    assert_close(kernels.linear(x[None], weight), product[None])


@pytest.mark.parametrize("dtype", DTYPES[1:] or [torch.float16])
@pytest.mark.parametrize("shape", [(130, 272, 72), *[(2051, 6000, 1032)] * ON_GPU])
def test_the_gated_product_of_many_rows(dtype, shape):
    rows, outputs, inputs = shape
    x, weight = (
        normal(rows, inputs, dtype=dtype),
        normal(outputs, inputs, dtype=dtype) / inputs**0.5,
    )
    expected = reference.project(x.float(), weight.float(), None, None, "silu")
    assert_close(triton_gate.gated_product(x, weight), expected)


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "rotates", "normalizes"),
    [(16, 8, 128, True, True), (9, 3, 64, True, False), (2, 1, 24, False, True)],
)
def test_rotate_and_cache(dtype, heads, kv_heads, dim, rotates, normalizes):
    batch, table, _ = paged_batch([(0, 5), (21, 1), (14, 3)], 4)
    qkv = normal(9, heads + 2 * kv_heads, dim, dtype=dtype)
    cache = normal(table.max() + 1, 2, kv_heads, 4, dim, dtype=dtype).permute(1, 2, 0, 3, 4)
    rotary = normal(32, dim).sin() if rotates else None
    gains = HeadNorms(normal(dim, dtype=dtype), normal(dim, dtype=dtype), 1e-6, float(rotates))
    extras = rotary, gains if normalizes else None
    expected_cache = cache.clone()
    expected = reference.rotate_and_cache(qkv.clone(), expected_cache, batch, *extras)
    assert_close(tuned.rotate_and_cache(qkv, cache, batch, *extras), expected)
    assert_close(cache, expected_cache)


DECODE = [(0, 1), (170, 1), (37, 3)]
MIXED = [(63, 1), (0, 70), (131, 41), (5, 5)]
SHARING = [(1030 + 3 * i, 1 + i % 2) for i in range(10)] + [(1024, 20)]
LONG = [(16000, 1), (15000, 700)] + [(50 + 7 * i, 1) for i in range(90)]
UNEVEN = [(3, 1), (900, 2), (0, 1), *[(20 + i, 1) for i in range(12)], (400, 1)]
ATTENTION_CASES = [
    (torch.float32, DECODE, 4, 2, 16, 16, None),
    (torch.float32, UNEVEN, 3, 1, 16, 16, None),
    (torch.float32, UNEVEN, 2, 2, 16, 16, 100),
    (torch.float32, MIXED, 3, 1, 24, 5, None),
    (torch.float32, MIXED, 2, 1, 16, 16, 20),
    (torch.float32, SHARING, 2, 1, 16, 16, None),
    (torch.float32, [(700, 2)], 2, 1, 16, 16, 40),
    (torch.float32, [*SHARING[:9], (3000, 1)], 2, 1, 16, 16, None),
]
if ON_GPU:
    ATTENTION_CASES += [
        (torch.bfloat16, DECODE, 16, 8, 128, 16, None),
        (torch.bfloat16, MIXED, 16, 8, 128, 16, None),
        (torch.bfloat16, SHARING, 16, 8, 128, 16, None),
        (torch.bfloat16, LONG, 32, 8, 128, 16, None),
        (torch.bfloat16, SHARING, 9, 3, 64, 32, 300),
        (torch.float16, SHARING, 9, 3, 64, 16, None),
        (torch.bfloat16, MIXED, 24, 1, 80, 7, None),
        (torch.bfloat16, MIXED, 2, 2, 256, 16, None),
        (torch.bfloat16, LONG, 16, 4, 256, 16, None),
        (torch.bfloat16, UNEVEN * 40, 32, 8, 128, 16, None),
        (torch.bfloat16, LONG * 2 + [(1023, 1), (1024, 1), (2000, 3)], 16, 8, 128, 16, None),
        (torch.float32, MIXED, 2, 1, 256, 16, None),
    ]


@pytest.mark.parametrize(
    ("dtype", "requests", "heads", "kv_heads", "dim", "block_size", "window"), ATTENTION_CASES
)
def test_attention(dtype, requests, heads, kv_heads, dim, block_size, window):
    check_attention(dtype, requests, heads, kv_heads, dim, block_size, window)


@pytest.mark.gpu
@pytest.mark.parametrize("cached", [torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize("requests", [MIXED, SHARING])
def test_attention_to_an_fp8_cache(cached, requests):
    check_attention(torch.bfloat16, requests, 8, 2, 128, 16, None, cached)


def test_attention_over_the_smaller_tiles_of_a_layer_with_larger_heads():
    dtype = torch.bfloat16 if ON_GPU else torch.float32
    check_attention(dtype, [(3, 11), (20, 1)], 4, 2, 16, 8, 6, narrow_tokens=2, wide_tokens=2)


def check_attention(
    dtype, requests, heads, kv_heads, dim, block_size, window, cached=None, **tile_sizes
):
    shared = 1024 // block_size if requests[0] == SHARING[0] else 0
    batch, table, starts = paged_batch(requests, block_size, shared)
    cache = torch.full([table.max() + 1, 2, kv_heads, block_size, dim], torch.nan, device=DEVICE)
    cache = cache.permute(1, 2, 0, 3, 4)
    for _, index in batch.spans:  # all that no request has written stays NaN
        cache[:, :, index // block_size, index % block_size] = normal(2, kv_heads, len(index), dim)
    cache, tokens = cache.to(cached or dtype), len(batch.slots)
    query = normal(tokens, heads + 2 * kv_heads, dim, dtype=dtype)[:, :heads]

    tiler = replace(tuned.tiler(cache, heads // kv_heads, len(requests), 3), **tile_sizes)
    prefixes = SharedPrefixes(table, block_size, np.arange(len(requests)))
    lists = tiler.cut(starts, batch.counts, prefixes)
    assert bool(len(lists[2])) == bool(shared)
    room = tiler.capacities(tokens, mixed=True)
    padded = [np.pad(t, [(0, n - len(t)), (0, 0)]) for t, n in zip(lists, room, strict=True)]
    tiles = tiler.view(torch.from_numpy(np.concatenate(padded).ravel()).to(DEVICE), tokens, True)
    for splits, extras in [(1, ()), (3, (2.0, 4 * normal(heads)))]:  # a soft cap, and sinks
        batch.tiles = replace(tiles, shared_splits=splits)
        expected = reference.attend(query.float(), cache.float(), batch, 0.2, window, *extras)
        assert_close(tuned.attend(query, cache, batch, 0.2, window, *extras), expected)


LATENT_CASES = [(torch.float32, [(70, 1)], 18, 24, 8), (torch.float32, [(0, 4), (37, 2)], 2, 32, 2)]
if ON_GPU:
    LATENT_CASES += [(torch.bfloat16, each, 128, 512, 64) for each in (DECODE, MIXED, UNEVEN)]
    LATENT_CASES += [(torch.bfloat16, LONG, 20, 512, 64), (torch.float32, MIXED, 16, 512, 64)]


@pytest.mark.parametrize(("dtype", "requests", "heads", "latent", "rest"), LATENT_CASES)
def test_attention_to_latents(dtype, requests, heads, latent, rest):
    batch, table, _ = paged_batch(requests, 5)
    cache = torch.full([table.max() + 1, 5, latent + rest], torch.nan, device=DEVICE, dtype=dtype)
    for _, index in batch.spans:
        cache.flatten(0, 1)[index] = normal(len(index), latent + rest, dtype=dtype)
    query = normal(len(batch.slots) + 1, heads, latent + rest, dtype=dtype)
    expected = reference.attend_latents(query.float(), cache.float(), batch, 0.05, latent)
    batch.block_table = torch.cat([batch.block_table, 0 * batch.block_table[:1]])
    batch.slots = torch.cat([batch.slots, batch.slots[-1:] + 1])  # The last token is padding.
    batch.positions = torch.cat([batch.positions, batch.positions[-1:] + 10**6])
    assert_close(tuned.attend_latents(query, cache, batch, 0.05, latent), expected)


@pytest.mark.parametrize("seed", range(100))
def test_tiles_cover_each_token_once_and_fit_their_lists(seed):
    random = np.random.default_rng(seed)
    requests, fill = random.choice([1, 2, 9, 40, 300]), random.choice([0, 1, 16, 132])
    tiler = Tiler(random.choice([1, 4, 8]), 32, requests, random.choice([1, 6]), fill)
    counts = random.choice([1, 1, 1, 6, 70][: random.choice([1, 4, 5])], requests)
    starts = random.lognormal(5, 2, requests).astype(np.int64) if seed % 9 else counts * 0 + 2**31
    narrow, wide, _ = lists = tiler.cut(starts, counts, None)
    size = int(counts.sum())
    assert (np.array([*map(len, lists)]) <= tiler.capacities(size, True)).all()
    whole = np.concatenate([narrow[narrow[:, 3] == 0], wide])
    tokens = whole[:, 0].repeat(whole[:, 1]) + offsets_within(whole[:, 1])
    assert sorted(tokens) == list(range(size))
    parts = narrow[narrow[:, 3] == 0, 4]
    assert (narrow[:, 3] == offsets_within(parts)).all()
    tiles = tiler.view(torch.zeros(10**5, dtype=torch.int64), size, True)
    assert (narrow[tiles.max_parts :, 4] == 1).all()


def test_a_shared_prefix_ends_within_its_requests_whatever_the_bound_on_their_starts():
    table = np.zeros((80, 40), np.int32)
    table[:, :9], table[:, 9] = np.arange(1, 10), np.arange(10, 90)
    prefixes = SharedPrefixes(table, 16, np.arange(80))
    assert prefixes.find(np.ones(80, bool), np.full(80, 2**31)) == [(0, 80, 128)]


def test_many_small_groups_share_their_prefixes():
    table = 1000 + np.arange(26 * 140, dtype=np.int32).reshape(26, 140)
    for first, end, blocks in [(1, 9, 64), (9, 12, 128), (12, 16, 47), (18, 26, 130)]:
        table[first:end, :blocks] = table[first, :blocks]
    eligible = np.arange(26) != 25
    found = SharedPrefixes(table, 16, np.arange(26)).find(eligible, np.full(26, 2200))
    assert found == [(1, 9, 1024), (12, 16, 640), (18, 25, 2048)]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(2, 2, 32), (4, 2, 24)])
def test_bidirectional_attention(dtype, heads, kv_heads, dim):
    batch, _, _ = paged_batch([(0, 1), (0, 70), (0, 5), (0, 5), (0, 32)], 16)
    qkv = normal(len(batch.slots), heads + 2 * kv_heads, dim, dtype=dtype)
    expected = reference.attend_packed(qkv.float(), kv_heads, batch, 0.2)
    assert_close(tuned.attend_packed(qkv, kv_heads, batch, 0.2), expected)
