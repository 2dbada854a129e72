"""The gated delta rule for prompts, which chunks turn into matrix products.

The step's tokens are cut into chunks wherever their requests begin. The first kernel does all that
needs no state, for every chunk at once. The second then takes each prompt's state through the
chunks that the prompt has tokens in.
"""

import triton
import triton.language as tl

from corellm.kernels.recurrent import UNIT_EPS
from corellm.kernels.triton_chain import await_inputs

_EPS = tl.constexpr(UNIT_EPS)


@triton.jit
def unit_length(x: tl.tensor) -> tl.tensor:
    x = x.to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) + _EPS)


@triton.jit
def log_fade(gate: tl.tensor, log_rate: tl.tensor, bias: tl.tensor) -> tl.tensor:
    x = gate.to(tl.float32) + bias
    small = tl.exp(-tl.abs(x))  # 1 + small would round away what a slow head forgets.
    return -tl.exp(log_rate) * (tl.maximum(x, 0) + tl.where(small < 1e-4, small, tl.log(1 + small)))


@triton.jit
def _invert(lower: tl.tensor, BITS: tl.constexpr, TYPE: tl.constexpr) -> tl.tensor:
    """The inverse of 1 + `lower`, built from the inverses of ever larger diagonal blocks.

    A power series would be shorter, but its terms cancel badly where keys repeat.
    """
    i, j = tl.arange(0, 1 << BITS)[:, None], tl.arange(0, 1 << BITS)[None, :]
    inverse = (tl.where(i == j, 1.0, 0.0) - tl.where(i ^ j == 1, lower, 0.0)).to(TYPE)
    for level in tl.static_range(1, BITS):
        corners = tl.where((i ^ j) >> level == 1, lower, 0.0).to(TYPE)
        joined = tl.dot(inverse, corners, input_precision="ieee").to(TYPE)
        inverse -= tl.dot(joined, inverse, input_precision="ieee").to(TYPE)
    return inverse


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["gates", "rows"])
def prepare_chunks(
    qkv: tl.tensor, gates: tl.tensor, log_rates: tl.tensor, biases: tl.tensor, rows: tl.tensor,
    units: tl.tensor, mixers: tl.tensor, faded: tl.tensor, tokens: int, gate_stride: int,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    K_BLOCK: tl.constexpr, BITS: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one chunk and one head. It fills its part of these:

    - `units` [tokens, 2, key heads, K]: the queries and keys, scaled to their lengths;
    - `faded` [heads, tokens]: the log of what is left of the state that the chunk began with;
    - `mixers` [heads, tokens, 2, chunk]: how much each token's error changes the state, and how
      much each query reads of each change. Between two requests, both are zero.
    """
    head, SHARERS, KEYS = tl.program_id(1), HEADS // KEY_HEADS, KEY_HEADS * K
    within, k = tl.arange(0, 1 << BITS), tl.arange(0, K_BLOCK)
    TYPE: tl.constexpr = qkv.dtype.element_ty
    token = (tl.program_id(0) << BITS).to(tl.int64) + within
    is_token, row = token < tokens, tl.load(rows + token, token < tokens, -1)
    in_keys, key_at = is_token[:, None] & (k[None, :] < K), head // SHARERS * K + k[None, :]
    await_inputs(CHAINED)
    given = qkv + token[:, None] * (2 * KEYS + HEADS * V) + key_at
    queries = (unit_length(tl.load(given, in_keys, 0.0)) * K**-0.5).to(TYPE)
    keys = unit_length(tl.load(given + KEYS, in_keys, 0.0)).to(TYPE)
    if head % SHARERS == 0:
        tl.store(units + token[:, None] * 2 * KEYS + key_at, queries, in_keys)
        tl.store(units + token[:, None] * 2 * KEYS + KEYS + key_at, keys, in_keys)

    gate = gates + token * gate_stride + head
    writes = tl.sigmoid(tl.load(gate, is_token, 0.0).to(tl.float32))
    rate, bias = tl.load(log_rates + head), tl.load(biases + head)
    logs = log_fade(tl.load(gate + HEADS, is_token, 0.0), rate, bias)
    sees = (row[:, None] == row[None, :]) & (within[:, None] >= within[None, :])
    so_far = tl.sum(tl.where(sees, logs[None, :], 0.0), 1)
    tl.store(faded + head * tokens + token, so_far, is_token)
    fades = tl.exp(tl.minimum(so_far[:, None] - so_far[None, :], 0.0))
    at = mixers + (((head * tokens + token[:, None]) * 2) << BITS) + within[None, :]
    scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * fades
    tl.store(at + (1 << BITS), tl.where(sees, scores, 0.0), is_token[:, None])

    # Each write depends on the earlier ones, which makes a triangular system of equations.
    overlaps = tl.dot(keys, tl.trans(keys), input_precision="ieee") * fades * writes[:, None]
    # A product would carry one request's NaN to the others. Its own keys and gates still have it.
    counts = sees & (within[:, None] > within[None, :]) & (overlaps == overlaps)
    FINE: tl.constexpr = tl.float32 if TYPE.is_fp32() else tl.float16
    inverse = _invert(tl.where(counts, overlaps, 0.0), BITS, FINE) * writes[None, :]
    tl.store(at, tl.where(sees, inverse, 0.0), is_token[:, None])


@triton.jit(do_not_specialize=["tokens", "requests"], do_not_specialize_on_alignment=["rows"])
def run_chunks(
    qkv: tl.tensor, out: tl.tensor, states: tl.tensor, bounds: tl.tensor, rows: tl.tensor,
    units: tl.tensor, mixers: tl.tensor, faded: tl.tensor, tokens: int, requests: int,
    state_stride: int, MOST: tl.constexpr, REQUESTS: tl.constexpr,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    K_BLOCK: tl.constexpr, V_BLOCK: tl.constexpr, BITS: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """A program holds some columns of one head of a state. The grid's last axis takes in turn the
    requests with more than MOST tokens. Only prompts are that long, and those have no drafts.
    """
    TYPE: tl.constexpr = qkv.dtype.element_ty
    head, KEYS, VALUES = tl.program_id(1), KEY_HEADS * K, HEADS * V
    k, v = tl.arange(0, K_BLOCK), tl.program_id(0) * V_BLOCK + tl.arange(0, V_BLOCK)
    key_at, value_at = head // (HEADS // KEY_HEADS) * K + k[None, :], head * V + v[None, :]
    live, within = (k[:, None] < K) & (v[None, :] < V), tl.arange(0, 1 << BITS)
    await_inputs(CHAINED)
    request = tl.arange(0, REQUESTS)
    firsts = tl.load(bounds + request, request < requests, 0)
    ends = tl.load(bounds + request + 1, request < requests, 0)
    is_long = (ends - firsts > MOST).to(tl.int32)
    numbers = tl.cumsum(is_long, 0) * is_long - 1
    for number in range(tl.program_id(2), tl.sum(is_long), tl.num_programs(2)):
        first, end = tl.sum(firsts * (numbers == number)), tl.sum(ends * (numbers == number))
        stored = states + tl.load(rows + first) * state_stride + head * K * V
        stored += k[:, None] * V + v[None, :]
        state = tl.load(stored, live, 0.0).to(tl.float32)
        for chunk in range(first >> BITS << BITS, end, 1 << BITS):
            token = (chunk + within).to(tl.int64)[:, None]
            is_own = (token >= first) & (token < end)
            in_keys, in_values = is_own & (k[None, :] < K), is_own & (v[None, :] < V)
            queries = tl.load(units + token * 2 * KEYS + key_at, in_keys, 0.0)
            keys = tl.load(units + token * 2 * KEYS + KEYS + key_at, in_keys, 0.0)
            values = tl.load(
                qkv + token * (2 * KEYS + VALUES) + 2 * KEYS + value_at, in_values, 0.0
            )
            mixer = mixers + (((head * tokens + token) * 2) << BITS) + within[None, :]
            inverse, scores = tl.load(mixer, is_own, 0.0), tl.load(mixer + (1 << BITS), is_own, 0.0)
            so_far = tl.load(faded + head * tokens + token, is_own, 0.0)
            whole = tl.load(faded + head * tokens + tl.minimum(chunk + (1 << BITS), end) - 1)

            before, left = state.to(TYPE), tl.exp(so_far)
            errors = values.to(tl.float32) - tl.dot(keys, before, input_precision="ieee") * left
            errors = tl.where(is_own, errors, 0.0).to(TYPE)
            changes = tl.dot(inverse, errors, input_precision="ieee")
            read = tl.dot(queries, before, input_precision="ieee") * left
            read = tl.dot(scores, changes.to(TYPE), read, input_precision="ieee")
            tl.store(out + token * VALUES + value_at, read, in_values)
            changes = (changes * tl.exp(tl.minimum(whole - so_far, 0.0))).to(TYPE)
            state = tl.dot(tl.trans(keys), changes, state * tl.exp(whole), input_precision="ieee")
        tl.store(stored, state, live)
