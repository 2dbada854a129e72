"""Chooses experts, sorts the pairs into tiles, and adds up the results, all in fixed shapes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from corellm.kernels.experts import Choice, Routes
from corellm.kernels.triton_chain import await_inputs, chained

_BLOCK = 1024


@triton.jit
def _best_groups(
    keys: tl.tensor, at: tl.tensor, COUNT: tl.constexpr, GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr, SUMS_TWO: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The same keys, with minus infinity for the experts of all other groups."""
    SIZE: tl.constexpr = COUNT // GROUPS
    worth = tl.full(keys.shape, -float("inf"), tl.float32)
    for group in range(GROUPS):
        own = tl.where(at // SIZE == group, keys, -float("inf"))
        best = tl.max(own)
        if SUMS_TWO:
            best += tl.max(tl.where(at == tl.argmax(own, 0), -float("inf"), own))
        worth = tl.where(at // SIZE == group, best, worth)
    kept = tl.full(keys.shape, -float("inf"), tl.float32)
    for _ in range(TOP_GROUPS):
        wins = at // SIZE == tl.argmax(worth, 0) // SIZE
        kept, worth = tl.where(wins, keys, kept), tl.where(wins, -float("inf"), worth)
    return kept


@triton.jit
def _choose(
    logits: tl.tensor, bias: tl.tensor, chosen: tl.tensor, weights: tl.tensor, scale: float,
    COUNT: tl.constexpr, TOP_K: tl.constexpr, SIGMOID: tl.constexpr, NORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr,
    BLOCK: tl.constexpr, SLOTS: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    token, at, slot = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK), tl.arange(0, SLOTS)
    await_inputs(CHAINED)
    x = tl.load(logits + token * COUNT + at, at < COUNT, -float("inf"))
    if SIGMOID:
        scores = tl.sigmoid(x)
    else:
        scores = tl.exp(x - tl.max(x))
        scores /= tl.sum(scores)
    keys = scores
    if bias is not None:
        keys += tl.load(bias + at, at < COUNT, 0.0)
    # A token that is NaN still names real experts, and its weights carry the NaN on.
    keys = tl.where(at < COUNT, tl.where(keys == keys, keys, 0.0), -float("inf"))
    if TOP_GROUPS < GROUPS:
        keys = _best_groups(keys, at, COUNT, GROUPS, TOP_GROUPS, bias is not None)
    experts, shares = tl.zeros([SLOTS], tl.int32), tl.zeros([SLOTS], tl.float32)
    for taken in range(TOP_K):
        best = tl.argmax(keys, 0)
        experts = tl.where(slot == taken, best, experts)
        shares = tl.where(slot == taken, tl.sum(tl.where(at == best, scores, 0.0)), shares)
        keys = tl.where(at == best, -float("inf"), keys)
    if NORMALIZE:
        shares /= tl.sum(shares) + 1e-20
    tl.store(chosen + token * TOP_K + slot, experts, slot < TOP_K)
    tl.store(weights + token * TOP_K + slot, shares * scale, slot < TOP_K)


def choose(logits: Tensor, choice: Choice, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    (tokens, count), top_k = logits.shape, choice.top_k
    chosen = logits.new_empty(tokens, top_k, dtype=torch.int64)
    weights = logits.new_empty(tokens, top_k)
    _choose[tokens,](
        logits.contiguous(), bias, chosen, weights, float(choice.scale), count, top_k,
        choice.is_sigmoid, choice.normalize, choice.groups, choice.top_groups,
        triton.next_power_of_2(count), triton.next_power_of_2(top_k),
        num_warps=1, **chained(logits.device),
    )  # fmt: skip
    return chosen, weights


@triton.jit(do_not_specialize=["pairs", "tiles"])
def _sort_pairs(
    experts: tl.tensor, order: tl.tensor, tile_experts: tl.tensor, pairs: int, tiles: int,
    COUNT: tl.constexpr, TILE: tl.constexpr, BINS: tl.constexpr, BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """Each program fills the tiles of one expert, and one more marks the tiles that are left."""
    own, at, bins = tl.program_id(0), tl.arange(0, BLOCK), tl.arange(0, BINS)
    await_inputs(CHAINED)
    counts = tl.zeros([BINS], tl.int32)
    for first in range(0, pairs, BLOCK):
        expert = tl.load(experts + first + at, first + at < pairs, -1).to(tl.int32)
        counts += tl.histogram(tl.where((expert >= 0) & (expert < COUNT), expert, COUNT), BINS)
    start = tl.sum(tl.where(bins < own, (counts + TILE - 1) // TILE, 0))
    stop = tiles
    if own < COUNT:
        place = start * TILE
        for first in range(0, pairs, BLOCK):
            is_own = tl.load(experts + first + at, first + at < pairs, -1) == own
            tl.store(order + place + tl.cumsum(is_own.to(tl.int32), 0) - 1, first + at, is_own)
            place += tl.sum(is_own.to(tl.int32))
        stop = (place + TILE - 1) // TILE
        tl.store(order + place + at, pairs, place + at < stop * TILE)
    for first in range(start, stop, BLOCK):
        tl.store(tile_experts + first + at, tl.where(own < COUNT, own, -1), first + at < stop)


def routes(experts: Tensor, count: int, invariant: bool = False) -> Routes:
    """There are enough tiles for any imbalance, since an expert leaves at most one part empty."""
    pairs = len(experts)
    if pairs <= max(8, count // 4) and not invariant:  # So few pairs rarely share an expert.
        return Routes(experts, count)
    usual = 3 * pairs // (2 * count)  # Most experts should fit one tile, and so be read once.
    tile = 64 if invariant else min(128, max(16, triton.next_power_of_2(usual)))
    tiles = min(pairs, pairs // tile + count)
    order, tile_experts = (experts.new_empty(n, dtype=torch.int32) for n in (tiles * tile, tiles))
    _sort_pairs[count + 1,](
        experts, order, tile_experts, pairs, tiles,
        count, tile, max(32, triton.next_power_of_2(count + 1)), _BLOCK, **chained(experts.device),
    )  # fmt: skip
    return Routes(experts, count, tile, order, tile_experts)


@triton.jit
def _combine(
    out: tl.tensor, y: tl.tensor, weights: tl.tensor, experts: tl.tensor, width: int,
    COUNT: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    token, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(CHAINED)
    total = tl.load(out + token * width + at, at < width, 0.0).to(tl.float32)
    for slot in tl.static_range(TOP_K):
        pair = token * TOP_K + slot
        expert = tl.load(experts + pair)
        live = (at < width) & (expert >= 0) & (expert < COUNT)
        total += tl.load(y + pair * width + at, live, 0.0).to(tl.float32) * tl.load(weights + pair)
    tl.store(out + token * width + at, total, at < width)


def combine(out: Tensor, y: Tensor, weights: Tensor, routes: Routes) -> Tensor:
    tokens, width = out.shape
    _combine[tokens, -(-width // _BLOCK)](
        out, y, weights, routes.experts, width,
        routes.count, weights.shape[1], _BLOCK, **chained(out.device),
    )  # fmt: skip
    return out
