"""Triton kernels for the work between matrix products. reference.py says what each computes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from corellm.kernels.batch import Batch
from corellm.kernels.reference import HeadNorms
from corellm.kernels.triton_chain import await_inputs, chained


@triton.jit
def _rms_norm(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, eps: float, OFFSET: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, BLOCK)
    gain = tl.load(weight + column, column < WIDTH).to(tl.float32)
    if OFFSET != 0:
        gain += OFFSET
    await_inputs(CHAINED)
    at = tl.program_id(0).to(tl.int64) * WIDTH + column
    row = tl.load(x + at, column < WIDTH, 0.0).to(tl.float32)
    tl.store(out + at, row * tl.rsqrt(tl.sum(row * row) / WIDTH + eps) * gain, column < WIDTH)


def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float = 0.0) -> Tensor:
    x = x.contiguous()
    out, width = torch.empty_like(x), x.shape[-1]
    block = 1 << (width - 1).bit_length()
    _rms_norm[(x.numel() // width,)](
        x, weight, out, eps, offset, width, block,
        num_warps=min(16, max(1, block // 256)), **chained(x.device),
    )  # fmt: skip
    return out


@triton.jit
def _gated_norm(
    x: tl.tensor, gate: tl.tensor, weight: tl.tensor, out: tl.tensor, gate_stride: int, eps: float,
    HEADS: tl.constexpr, DIM: tl.constexpr, HEAD_BLOCK: tl.constexpr, DIM_BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, DIM_BLOCK)[None, :]
    head = (tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK))[:, None]
    at, live = head * DIM + column, (head < HEADS) & (column < DIM)
    gain = tl.load(weight + column + head * 0, live, 0.0).to(tl.float32)
    await_inputs(CHAINED)
    value = tl.load(x + token * HEADS * DIM + at, live, 0.0).to(tl.float32)
    opening = tl.load(gate + token * gate_stride + at, live, 0.0).to(tl.float32)
    value *= tl.rsqrt(tl.sum(value * value, 1, keep_dims=True) / DIM + eps) * gain
    tl.store(out + token * HEADS * DIM + at, value * opening * tl.sigmoid(opening), live)


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    x, gate = x.contiguous(), gate if gate.stride(1) == 1 else gate.contiguous()
    out, dim, heads = torch.empty_like(x), len(weight), x.shape[1] // len(weight)
    _gated_norm[len(x), -(-heads // 16)](
        x, gate, weight, out, gate.stride(0), eps, heads, dim, 16, triton.next_power_of_2(dim),
        **chained(x.device),
    )  # fmt: skip
    return out


@triton.jit
def _silu_gate(
    x: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr
) -> None:
    await_inputs(CHAINED)
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(x + row * 2 * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
    up = tl.load(x + row * 2 * WIDTH + WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + column, gate * tl.sigmoid(gate) * up, column < WIDTH)


def silu_gate(x: Tensor) -> Tensor:
    """The SiLU of the first half of each row, times its second half."""
    rows, width = x.shape[0], x.shape[1] // 2
    out = x.new_empty(rows, width)
    _silu_gate[(rows, -(-width // 1024))](x.contiguous(), out, width, 1024, **chained(x.device))
    return out


@triton.jit(
    do_not_specialize=["head_lines"],
    do_not_specialize_on_alignment=["positions", "cache_index"],
)
def _rotate_and_cache(
    qkv: tl.tensor, cache: tl.tensor, positions: tl.tensor, cache_index: tl.tensor,
    rotary: tl.tensor, query_norm: tl.tensor, key_norm: tl.tensor, eps: float,
    OFFSET: tl.constexpr, key_scale: float, value_scale: float, MOST: tl.constexpr,
    head_lines: int, BLOCK_LINES: tl.constexpr, PAGE: tl.constexpr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr, PAIRS: tl.constexpr,
    HEAD_BLOCK: tl.constexpr, HALF_BLOCK: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK))[:, None]
    column = tl.arange(0, HALF_BLOCK)[None, :]
    live = (head < HEADS + 2 * KV_HEADS) & (column < HALF)
    is_query, changes = head < HEADS, live & (head < HEADS + KV_HEADS)
    place = tl.load(cache_index + token)
    turns, pair, apart = changes, column, HALF
    if PAIRS < HALF:  # The values that do not turn are paired too, behind those that do.
        turns, apart = changes & (pair < PAIRS), tl.where(pair < PAIRS, PAIRS, HALF - PAIRS)
        column = tl.where(pair < PAIRS, pair, pair + PAIRS)
    if query_norm is not None:
        gains = tl.where(is_query, query_norm, key_norm) + column
        low_gain, high_gain = tl.load(gains, changes, 1.0), tl.load(gains + apart, changes, 1.0)
        if OFFSET != 0:
            low_gain = tl.where(changes, low_gain.to(tl.float32) + OFFSET, 1.0)
            high_gain = tl.where(changes, high_gain.to(tl.float32) + OFFSET, 1.0)
    if rotary is not None:
        angles = rotary + tl.load(positions + token) * 2 * PAIRS + pair + head * 0
        cos, sin = tl.load(angles, turns, 1.0), tl.load(angles + PAIRS, turns, 0.0)
    await_inputs(CHAINED)

    source = qkv + (token * (HEADS + 2 * KV_HEADS) + head) * 2 * HALF + column
    low = tl.load(source, live, 0.0).to(tl.float32)
    high = tl.load(source + apart, live, 0.0).to(tl.float32)
    if query_norm is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / (2 * HALF) + eps)
        scale = tl.where(head < HEADS + KV_HEADS, scale, 1.0)
        low, high = low * scale * low_gain.to(tl.float32), high * scale * high_gain.to(tl.float32)
    if rotary is not None:
        low, high = low * cos - high * sin, high * cos + low * sin

    tl.store(source, low, live & is_query)
    tl.store(source + apart, high, live & is_query)
    if MOST > 0:  # The cache has a narrower type, and this is its greatest value.
        divisor = tl.where(head < HEADS + KV_HEADS, key_scale, value_scale)
        low = tl.clamp(low / divisor, -MOST, MOST, tl.PropagateNan.ALL)
        high = tl.clamp(high / divisor, -MOST, MOST, tl.PropagateNan.ALL)
    # Value heads follow key heads, in the cache as in qkv.
    line = place // PAGE * BLOCK_LINES + place % PAGE
    target = cache + ((head - HEADS).to(tl.int64) * head_lines + line) * 2 * HALF + column
    tl.store(target, low, live & (head >= HEADS))
    tl.store(target + apart, high, live & (head >= HEADS))


def line_strides(cache: Tensor) -> list[int]:
    """From one head and one block of a cache to the next, in units of the head size."""
    return [stride // cache.shape[-1] for stride in cache.stride()[1:3]]


def rotate_and_cache(
    qkv: Tensor,
    cache: Tensor,
    batch: Batch,
    rotary: Tensor | None,
    norms: HeadNorms | None,
    scales: tuple[float, float] = (1.0, 1.0),
) -> Tensor:
    qkv = qkv.contiguous()
    (tokens, all_heads, head_dim), kv_heads = qkv.shape, cache.shape[1]
    heads, half = all_heads - 2 * kv_heads, head_dim // 2
    pairs = half if rotary is None else rotary.shape[1] // 2
    gains = (norms.query, norms.key, norms.eps, norms.offset) if norms else (None, None, 0.0, 0.0)
    most = 0 if cache.dtype == qkv.dtype else torch.finfo(cache.dtype).max
    _rotate_and_cache[(tokens, -(-all_heads // 16))](
        qkv, cache, batch.positions, batch.cache_index, rotary, *gains, *scales, most,
        *line_strides(cache), batch.block_size,
        heads, kv_heads, half, pairs, 16, 1 << (half - 1).bit_length(), **chained(qkv.device),
    )  # fmt: skip
    return qkv[:, :heads]
