"""The gated delta rule on a GPU. recurrent.py says what it computes.

A program holds some columns of one head of one request's state. A request with few tokens takes
them one by one, here. One with more takes them in chunks, in triton_delta_chunks.py.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from corellm.kernels import gpu
from corellm.kernels.batch import Batch
from corellm.kernels.recurrent import DeltaRule
from corellm.kernels.triton_chain import await_inputs, chained
from corellm.kernels.triton_delta_chunks import log_fade, prepare_chunks, run_chunks, unit_length

_COLUMNS, _PROMPTS_AT_ONCE = 64, 8


@triton.jit(
    do_not_specialize=["tokens"], do_not_specialize_on_alignment=["gates", "positions", "rows"]
)
def _by_token(
    qkv: tl.tensor, gates: tl.tensor, out: tl.tensor, states: tl.tensor,
    log_rates: tl.tensor, biases: tl.tensor, bounds: tl.tensor, rows: tl.tensor,
    gate_stride: int, state_stride: int, MOST: tl.constexpr,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    K_BLOCK: tl.constexpr, V_BLOCK: tl.constexpr,
    positions: tl.tensor, absorbed: tl.tensor, known: tl.tensor, drafts: tl.tensor,
    draft_stride: int, tokens: int, SIZE: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    head, request, KEYS, VALUES = tl.program_id(1), tl.program_id(2), KEY_HEADS * K, HEADS * V
    k, v = tl.arange(0, K_BLOCK), tl.program_id(0) * V_BLOCK + tl.arange(0, V_BLOCK)
    key_at, value_at = head // (HEADS // KEY_HEADS) * K + k, head * V + v
    await_inputs(CHAINED)
    first = tl.load(bounds + request).to(tl.int64)
    if request == tl.num_programs(2) - 1:  # This one is no request, and clears the padding.
        for padding in range(first, tokens):
            tl.store(out + padding * VALUES + value_at, 0.0, v < V)
        return
    count = tl.load(bounds + request + 1) - first
    if count == 0 or count > MOST:
        return
    row, start = tl.load(rows + first), tl.load(positions + first)
    log_rate, bias = tl.load(log_rates + head), tl.load(biases + head)
    first_draft = tl.minimum(tl.load(known + first), start + count)
    stored = states + row * state_stride + (head * K + k[:, None]) * V + v[None, :]
    live = (k[:, None] < K) & (v[None, :] < V)
    state = tl.load(stored, live, 0.0).to(tl.float32)
    for position in range(tl.load(absorbed + first), start + count):
        token, is_new = first + position - start, position >= start
        kept = drafts + row * draft_stride + position % SIZE * (KEYS + VALUES + 2 * HEADS)
        given = qkv + token * (2 * KEYS + VALUES)
        kv = tl.where(is_new, given + KEYS, kept)
        gate = tl.where(is_new, gates + token * gate_stride, kept + KEYS + VALUES) + head
        key, value = tl.load(kv + key_at, k < K, 0.0), tl.load(kv + KEYS + value_at, v < V, 0.0)
        write, forget = tl.load(gate), tl.load(gate + HEADS)
        query = unit_length(tl.load(given + key_at, (k < K) & is_new, 0.0)) * K**-0.5
        if position >= first_draft:  # The ring is large enough that no program reads this entry.
            tl.store(kept + key_at, key, k < K)
            tl.store(kept + KEYS + value_at, value, v < V)
            tl.store(kept + KEYS + VALUES + head, write)
            tl.store(kept + KEYS + VALUES + HEADS + head, forget)
        unit_key = unit_length(key)[:, None]
        state *= tl.exp(log_fade(forget, log_rate, bias))
        change = value.to(tl.float32) - tl.sum(state * unit_key, 0)
        state += unit_key * (change * tl.sigmoid(write.to(tl.float32)))[None, :]
        if is_new:
            tl.store(out + token * VALUES + value_at, tl.sum(state * query[:, None], 0), v < V)
        if position + 1 == first_draft:
            tl.store(stored, state, live)


def gated_delta(
    qkv: Tensor, gates: Tensor, rule: DeltaRule, batch: Batch, invariant: bool = False
) -> Tensor:
    """Where chunks begin depends on the step, so an `invariant` result uses none."""
    (_, heads, key_dim, value_dim), size = rule.states.shape, rule.drafts.shape[1]
    out, bounds = qkv.new_empty(len(qkv), heads * value_dim), batch.sequences.bounds
    is_decoding = batch.tiles is not None and len(batch.tiles.wide) == 0
    has_chunks = len(qkv) > size and not (invariant or is_decoding)
    sizes = rule.key_heads, heads, key_dim, value_dim, max(16, triton.next_power_of_2(key_dim))
    _by_token[-(-value_dim // _COLUMNS), heads, len(bounds)](
        qkv, gates, out, rule.states, rule.log_rates, rule.biases, bounds, batch.cache_index,
        gates.stride(0), rule.states.stride(0), size if has_chunks else 2**30, *sizes, _COLUMNS,
        batch.positions, batch.num_absorbed, batch.num_known, rule.drafts, rule.drafts.stride(0),
        len(qkv), size, **chained(qkv.device),
    )  # fmt: skip
    if has_chunks:
        _by_chunk(qkv, gates, out, rule, batch, sizes)
    return out


def _by_chunk(
    qkv: Tensor, gates: Tensor, out: Tensor, rule: DeltaRule, batch: Batch, sizes: tuple[int, ...]
) -> None:
    key_heads, heads, key_dim, value_dim, _ = sizes
    bits = 6 if qkv.itemsize == 2 else 4  # float32 has no matrix unit to gain from larger chunks
    tokens, bounds, chain = len(qkv), batch.sequences.bounds, chained(qkv.device)
    prepared = (
        qkv.new_empty(tokens, 2, key_heads, key_dim),
        qkv.new_empty(heads, tokens, 2, 2**bits),
        qkv.new_empty(heads, tokens, dtype=torch.float32),
    )
    prepare_chunks[-(-tokens // 2**bits), heads](
        qkv, gates, rule.log_rates, rule.biases, batch.cache_index, *prepared, tokens,
        gates.stride(0), *sizes, bits, **chain,
    )  # fmt: skip
    requests, most_requests = len(bounds) - 1, triton.next_power_of_2(len(batch.block_table))
    is_roomy = gpu.describe(qkv.device).is_roomy and qkv.itemsize == 2
    columns, stages = (64, 3) if is_roomy else (32, 2)
    run_chunks[-(-value_dim // columns), heads, min(requests, _PROMPTS_AT_ONCE)](
        qkv, out, rule.states, bounds, batch.cache_index, *prepared, tokens, requests,
        rule.states.stride(0), rule.drafts.shape[1], most_requests, *sizes, columns, bits,
        num_stages=stages, **chain,
    )  # fmt: skip
