"""The CPU's kernels against the torch reference, as built for this CPU and for older ones."""

import math
import os
import platform
import shutil

import numpy as np
import pytest
import torch

from corellm import SamplingParams
from corellm.kernels import native
from corellm.kernels.batch import Batch
from corellm.kernels.cpu import CpuKernels
from corellm.kernels.cpu_native import NativeKernels
from corellm.kernels.reference import HeadNorms, Kernels
from corellm.kernels.tiles import offsets_within
from corellm.testing import assert_matches

BUILDS = [("native", torch.float32), ("native", torch.bfloat16)]
if platform.machine() == "x86_64":  # vectors of 8 and of 4 lanes, with no bfloat16 instruction
    BUILDS += [("haswell", torch.bfloat16), ("x86-64 -ffast-math", torch.float32)]
    BUILDS += [("haswell -mtune=znver3", torch.float32)]  # gcc fuses fewer sums for AMD's cores
reference = Kernels()


class NoFallback(NativeKernels):
    """Fails where its parent would hand over to torch."""

    def _is(self, tensor, *shape):
        assert super()._is(tensor, *shape)
        return True


@pytest.fixture(scope="module", params=BUILDS, ids=str)
def tuned(request):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    target, dtype = request.param
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CC", "cc" if target == "native" else f"cc -march={target}")
        library = native.library(dtype)
    assert library is not None
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield NoFallback(library, dtype, math.inf)
    torch.set_num_threads(threads)


@pytest.fixture
def normal(tuned):
    draw = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=draw).to(tuned._dtype)


def assert_close(found, expected):
    tolerance = 2e-2 if found.dtype == torch.bfloat16 else 1e-4
    torch.testing.assert_close(found.float(), expected.float(), atol=tolerance, rtol=tolerance)


def paged_batch(requests, block_size):
    """`requests` are (start, count), in shuffled blocks."""
    starts, counts = np.array(requests).T
    width = -(-(starts + counts).max() // block_size)
    table = 1 + np.random.default_rng(0).permutation(len(requests) * width).astype(np.int32)
    table, slots = table.reshape(-1, width), np.repeat(np.arange(len(requests)), counts)
    positions = np.repeat(starts, counts) + offsets_within(counts)
    index = table[slots, positions // block_size] * block_size + positions % block_size
    tensors = map(torch.from_numpy, (positions, slots, index, table))
    return Batch(*tensors, block_size, counts), table.max() + 1


@pytest.mark.parametrize(("inputs", "outputs"), [(1, 2), (45, 26), (576, 64), (3001, 18)])
def test_products(tuned, normal, inputs, outputs):
    weight = (normal(outputs, inputs).float() * inputs**-0.5).to(tuned._dtype)
    bias, gain = normal(outputs), normal(inputs)
    for rows in (0, 1, 2, 3, 5, 13, 25, 200):
        x, residual = normal(rows, inputs), normal(rows, outputs)
        product = x.double() @ weight.double().T
        assert_close(tuned.linear(x, weight, bias), product + bias)
        assert_close(tuned.logits(x, weight), product)
        assert_close(tuned.add_product(residual.clone(), x, weight), product + residual)
        normed = tuned.rms_norm(x, gain, 1e-5)
        assert_close(normed, reference.rms_norm(x.float(), gain, 1e-5))
        expected = reference.gate(normed.double() @ weight.double().T, "silu")
        assert_close(tuned.project(x, weight, None, (gain, 1e-5), "silu"), expected)
        assert torch.equal(tuned.logits(x, weight)[-1:], tuned.logits(x[-1:], weight))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "rotates", "normalizes"),
    [(16, 8, 128, True, True), (9, 3, 64, True, False), (2, 1, 22, False, True)],
)
def test_rotate_and_cache(tuned, normal, heads, kv_heads, dim, rotates, normalizes):
    batch, blocks = paged_batch([(0, 20), (21, 1), (14, 3)], 4)
    qkv = normal(24, heads + 2 * kv_heads, dim)
    cache = normal(blocks, 2, kv_heads, 4, dim).permute(1, 2, 0, 3, 4)
    rotary = normal(32, dim).float().sin() if rotates else None
    extras = (
        rotary,
        HeadNorms(normal(dim), normal(dim), 1e-6, float(rotates)) if normalizes else None,
    )
    expected_cache = cache.clone()
    expected = reference.rotate_and_cache(qkv.clone(), expected_cache, batch, *extras)
    assert_close(tuned.rotate_and_cache(qkv, cache, batch, *extras), expected)
    assert_close(cache, expected_cache)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "block_size", "window"),
    [
        (9, 3, 64, 16, None),
        (4, 2, 128, 32, None),
        (2, 2, 22, 5, 20),
        (7, 1, 80, 1, 100),
        (26, 1, 16, 100, 1),
    ],
)
def test_attention(tuned, normal, heads, kv_heads, dim, block_size, window):
    requests = [(0, 1), (63, 1), (64, 2), (0, 70), (131, 41), (16000 * (dim == 128), 3)]
    batch, blocks = paged_batch(requests, block_size)
    cache = torch.full([blocks, 2, kv_heads, block_size, dim], torch.nan, dtype=tuned._dtype)
    cache = cache.permute(1, 2, 0, 3, 4)
    for _, index in batch.spans:  # all that no request has written stays NaN
        cache[:, :, index // block_size, index % block_size] = normal(2, kv_heads, len(index), dim)
    query = normal(len(batch.slots), heads + 2 * kv_heads, dim)[:, :heads]
    found = tuned.attend(query, cache, batch, 0.2, window)
    assert_close(found, reference.attend(query.float(), cache.float(), batch, 0.2, window))
    extras = window, 2.0, 4 * normal(heads)  # with a soft cap and sinks
    expected = reference.attend(query.float(), cache.float(), batch, 0.2, *extras)
    assert_close(tuned.attend(query, cache, batch, 0.2, *extras), expected)

    batch, _ = paged_batch([*requests[:4], (171, 1), requests[5]], block_size)
    rows = [*range(74), 114, 115, 116, 117]  # of the fifth request, only the last token
    assert torch.equal(tuned.attend(query[rows], cache, batch, 0.2, window), found[rows])


def test_what_the_kernels_cannot_read_goes_to_torch(tuned, normal):
    kernels = NativeKernels(tuned._c, tuned._dtype, math.inf)
    x, weight = normal(2, 3, 8), normal(8, 5).T
    assert_close(kernels.linear(x, weight), x @ weight.T)
    x, weight = x[0].double(), weight.double().contiguous()
    assert_close(kernels.linear(x, weight), x @ weight.T)
    x, weight = normal(5, 64), normal(64, 64)
    expected = x.double() + x.double() @ weight.double().T
    assert_close(kernels.add_product(x, x.view(5, 64), weight), expected)
    with pytest.raises(RuntimeError):
        kernels.linear(normal(2, 7), normal(5, 8))


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_without_a_compiler(cpu_llm, tiny_reference, monkeypatch, caplog, compiler):
    monkeypatch.setenv("CC", compiler)
    params = SamplingParams(temperature=0, logprobs=2, prompt_logprobs=1)
    assert_matches(tiny_reference, cpu_llm().generate(["Hello", "a" * 70], params))
    assert caplog.text.count("plain torch") == 1


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_damaged_or_unwritable_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("CC", "cc -w")
    monkeypatch.setattr(native, "_FLAGS", [*native._FLAGS, "-O0"])
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert native.library(torch.float32)
    (kept,) = (tmp_path / "corellm").iterdir()
    kept.unlink()
    kept.write_text("damaged")
    for home in (tmp_path, os.devnull):
        native._load.cache_clear()
        monkeypatch.setenv("XDG_CACHE_HOME", str(home))
        assert native.library(torch.float32)
    assert kept.stat().st_size > 1000


@pytest.mark.parametrize("outputs", [8, 13, 48])
@pytest.mark.parametrize("rows", [1, 2, 7, 8, 128, 129])
def test_plain_torch_gives_the_product(rows, outputs):
    draw, kernels = torch.Generator().manual_seed(rows), CpuKernels()
    shapes = (rows, 40), (outputs, 20), (outputs,), (rows, outputs)
    wide, weight, bias, residual = (torch.randn(shape, generator=draw) for shape in shapes)
    x = wide[:, ::2]
    product = (x.double() @ weight.double().T).float()
    assert kernels.linear(x, weight).is_contiguous()
    torch.testing.assert_close(kernels.linear(x, weight, bias), product + bias)
    torch.testing.assert_close(kernels.add_product(residual.clone(), x, weight), product + residual)


@pytest.mark.parametrize(
    ("size", "alternatives"), [(1, 0), (3, 20), (37, 1), (5003, 20), (900, 64)]
)
def test_scores(tuned, size, alternatives):
    torch.manual_seed(size)
    logits, tokens = 8 * torch.randn(7, size), torch.randint(size, [7])
    logits[1], logits[2, 2:], logits[3], tokens[4] = logits[1].sort()[0], -torch.inf, 5.0, -1
    logits[5, -1], logits[6, 0] = torch.nan, torch.inf
    ids, logprobs, ranks = tuned.score(logits, tokens, alternatives, None)
    expected = reference.score(logits, tokens, alternatives, None)
    torch.testing.assert_close(logprobs, expected[1], equal_nan=True)
    assert ranks.tolist() == expected[2].tolist()
    assert logits.gather(1, ids)[:5].equal(logits.gather(1, expected[0])[:5])  # Ties may differ.
    assert all(len(set(row[1:])) == len(row) - 1 for row in ids.tolist())
