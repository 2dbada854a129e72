"""Sampling in Triton, with no sort. reference.py says what it computes, and noise.py the noise.

The best noisy score of a whole row is also the best of its nucleus whenever it lies inside. So
top-p only has to check the winner, and, if that fails, try again among the tokens above it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

_CHUNK = 4096
INF = tl.constexpr(float("inf"))


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * tl.full([], 0x85EBCA6B, tl.uint32)
    x = (x ^ (x >> 13)) * tl.full([], 0xC2B2AE35, tl.uint32)
    return x ^ (x >> 16)


@triton.jit
def _log(x: tl.tensor, QUICK: tl.constexpr) -> tl.tensor:
    """The quick one is a single instruction, and within 1e-6."""
    return libdevice.fast_logf(x) if QUICK else tl.log(x)


@triton.jit
def _gumbel(
    seeds: tl.tensor, positions: tl.tensor, row: int, token: tl.tensor, QUICK: tl.constexpr
) -> tl.tensor:
    step = tl.load(positions + row).to(tl.uint32) + tl.full([], 0x9E3779B9, tl.uint32)
    inner = _mix(tl.load(seeds + 2 * row).to(tl.uint32) ^ _mix(step))
    outer = _mix(tl.load(seeds + 2 * row + 1).to(tl.uint32) + inner)
    bits = _mix(_mix(token.to(tl.uint32) ^ inner) + outer).to(tl.int32) & 0x7FFFFFFF
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5)))))  # of -log(1 - u)
    return -_log(tl.where(u < 1 / 16, series, -_log(1 - u, QUICK)), QUICK)


@triton.jit(do_not_specialize_on_alignment=["temperature", "seeds", "positions"])
def _best_of_chunks(
    logits: tl.tensor, temperature: tl.tensor, seeds: tl.tensor, positions: tl.tensor,
    scores: tl.tensor, tokens: tl.tensor, peaks: tl.tensor, stride: int,
    VOCAB: tl.constexpr, KNOWN: tl.constexpr, CHUNK: tl.constexpr, QUICK: tl.constexpr,
) -> None:  # fmt: skip
    row, chunk = tl.program_id(0), tl.program_id(1)
    token = chunk * CHUNK + tl.arange(0, CHUNK)
    x = tl.load(logits + row.to(tl.int64) * stride + token, token < VOCAB, -INF)
    x = tl.where(token < KNOWN, x, -INF)
    broken = tl.max((x != x).to(tl.int32)) > 0
    at = row * tl.num_programs(1) + chunk
    tl.store(peaks + at, tl.max(x))
    heat = tl.load(temperature + row)
    if heat > 0:
        x += heat * _gumbel(seeds, positions, row, token, QUICK)
    best = tl.max(x)
    tl.store(scores + at, tl.where(broken, INF, best))
    tl.store(tokens + at, tl.where(broken, -1, tl.min(tl.where(x == best, token, VOCAB))))


@triton.jit
def _outside_nucleus(
    logits: tl.tensor, level: float, peak: float, heat: float, top_p: float,
    VOCAB: tl.constexpr, KNOWN: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Whether the tokens above `level` hold `top_p` of the mass already."""
    above, total = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for first in range(0, VOCAB, BLOCK):
        token = first + tl.arange(0, BLOCK)
        x = tl.where(token < KNOWN, tl.load(logits + token, token < VOCAB), -INF)
        weight = tl.exp((x - peak) / heat)
        above += tl.where(x > level, weight, 0.0)
        total += weight
    return (level < peak) & (tl.sum(above) >= top_p * tl.sum(total))


@triton.jit(do_not_specialize_on_alignment=["temperature", "top_p", "seeds", "positions"])
def _best_of_row(
    logits: tl.tensor, temperature: tl.tensor, top_p: tl.tensor, seeds: tl.tensor,
    positions: tl.tensor, scores: tl.tensor, tokens: tl.tensor, peaks: tl.tensor, out: tl.tensor,
    stride: int, VOCAB: tl.constexpr, KNOWN: tl.constexpr, CHUNKS: tl.constexpr,
    CHUNK_BLOCK: tl.constexpr, BLOCK: tl.constexpr, QUICK: tl.constexpr,
) -> None:  # fmt: skip
    row, chunk = tl.program_id(0), tl.arange(0, CHUNK_BLOCK)
    at, live = row * CHUNKS + chunk, chunk < CHUNKS
    score = tl.load(scores + at, live, -INF)
    winner = tl.min(tl.where(score == tl.max(score), tl.load(tokens + at, live, VOCAB), VOCAB))
    winner = tl.where(tl.max(score) > -INF, winner, -1)

    heat, mass = tl.load(temperature + row), tl.load(top_p + row)
    logits += row.to(tl.int64) * stride
    peak = tl.max(tl.load(peaks + at, live, -INF))
    unchecked = (mass < 1) & (heat > 0) & (winner >= 0)
    while unchecked:
        level = tl.load(logits + winner)
        unchecked = _outside_nucleus(logits, level, peak, heat, mass, VOCAB, KNOWN, BLOCK)
        if unchecked:
            best, owner = tl.full([BLOCK], -INF, tl.float32), tl.zeros([BLOCK], tl.int32)
            for first in range(0, VOCAB, BLOCK):
                token = first + tl.arange(0, BLOCK)
                x = tl.load(logits + token, token < VOCAB, -INF)
                noise = heat * _gumbel(seeds, positions, row, token, QUICK)
                x = tl.where((x > level) & (token < KNOWN), x + noise, -INF)
                owner = tl.where(x > best, token, owner)
                best = tl.maximum(best, x)
            winner = tl.min(tl.where(best == tl.max(best), owner, VOCAB))
    tl.store(out + row, winner)


def sample(
    logits: Tensor,
    temperature: Tensor,
    top_p: Tensor,
    seeds: Tensor,
    positions: Tensor,
    known: int | None = None,
) -> Tensor:
    rows, vocab = logits.shape
    known, chunks = vocab if known is None else known, -(-vocab // _CHUNK)
    quick = logits.is_cuda and torch.version.hip is None
    scores, peaks = logits.new_empty(rows, chunks), logits.new_empty(rows, chunks)
    tokens = logits.new_empty(rows, chunks, dtype=torch.int32)
    out = logits.new_empty(rows, dtype=torch.int64)
    _best_of_chunks[(rows, chunks)](
        logits, temperature, seeds, positions, scores, tokens, peaks, logits.stride(0),
        vocab, known, _CHUNK, quick,
    )  # fmt: skip
    _best_of_row[(rows,)](
        logits, temperature, top_p, seeds, positions, scores, tokens, peaks, out, logits.stride(0),
        vocab, known, chunks, 1 << (chunks - 1).bit_length(), 8192, quick, num_warps=16,
    )  # fmt: skip
    return out
