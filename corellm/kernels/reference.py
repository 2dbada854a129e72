"""Every operation in plain torch. Tuned kernels override these, and are tested against them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor

from corellm.kernels import experts, recurrent, sampling
from corellm.kernels.batch import Batch
from corellm.kernels.experts import Routes
from corellm.kernels.tiles import Tiler

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "swish": F.silu,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_new": partial(F.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh"),
}

Gain = tuple[Tensor, float]
"""An RMS norm's weight and epsilon."""


@dataclass(frozen=True)
class HeadNorms:
    """RMS norms of each query head and each key head."""

    query: Tensor
    key: Tensor
    eps: float
    offset: float = 0.0


def turn(heads: Tensor, angles: Tensor) -> Tensor:
    """Rotate [tokens, heads, dim] in float32, by each token's cosines and sines."""
    cos, sin = angles[:, None].chunk(2, dim=-1)
    low, high, rest = heads.float().tensor_split([cos.shape[-1], angles.shape[1]], dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1)


class Kernels:
    """A cache is a strided [2, kv_heads, blocks, block_size, head_dim]: keys, then values."""

    def tiler(
        self, cache: Tensor, group: int, max_requests: int, max_decode_tokens: int
    ) -> Tiler | None:
        """How `attend` wants a step cut up, for `group` query heads to a KV head."""
        return None

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return F.linear(x, weight, bias)

    def project(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        norm: Gain | None,
        gate: str | None,
        offset: float = 0.0,
    ) -> Tensor:
        """`linear`, after any `norm`, to whose weight `offset` is added, and before any `gate`."""
        y = self.linear(x if norm is None else self.rms_norm(x, *norm, offset), weight, bias)
        return y if gate is None else self.gate(y, gate)

    def add_product(self, residual: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        """Add `x @ weight.T` to `residual`, in place."""
        return residual.addmm_(x, weight.t())

    def logits(self, x: Tensor, weight: Tensor) -> Tensor:
        return self.linear(x, weight).float()

    choose = staticmethod(experts.choose)

    def routes(self, experts: Tensor, count: int) -> Routes:
        return Routes(experts, count)

    def routed_product(self, x: Tensor, weight: Tensor, routes: Routes, gate: str | None) -> Tensor:
        """A row for each pair. `x` is contiguous, with a row for each pair or for each token.

        The rows of other ranks' experts are left uninitialized.
        """
        stack = weight.unflatten(0, (routes.count, -1))
        outputs = stack.shape[1] // (2 if gate else 1)
        return routes.by_expert(
            x, outputs, lambda expert, rows: self.project(rows, stack[expert], None, None, gate)
        )

    def combine(self, out: Tensor, y: Tensor, weights: Tensor, routes: Routes) -> Tensor:
        return experts.combine(out, y, weights, routes)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, offset: float = 0.0) -> Tensor:
        """`offset` is added to the weight, in float32."""
        wide, weight = x.float(), weight.float() + offset if offset else weight
        return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight).to(x.dtype)

    def gated_norm(self, x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
        """The RMS norm of each head of [tokens, heads * len(weight)], times the SiLU of `gate`."""
        heads = self.rms_norm(x.unflatten(1, (-1, len(weight))), weight, eps)
        return heads.flatten(1) * F.silu(gate)

    def gate(self, x: Tensor, activation: str) -> Tensor:
        """Multiply the second half of each row by the activation of the first."""
        gate, up = x.chunk(2, dim=-1)
        return ACTIVATIONS[activation](gate) * up

    def rotate(
        self,
        qkv: Tensor,
        kv_heads: int,
        batch: Batch,
        rotary: Tensor | None,
        norms: HeadNorms | None,
    ) -> Tensor:
        """Normalize and rotate the queries and keys, in place.

        `qkv` is [tokens, heads + 2 * kv_heads, head_dim]. `rotary` is float32 [positions,
        width]: each position's cosines, then its sines. Only the first `width` of a head turn.
        """
        if norms is None and rotary is None:
            return qkv
        both = qkv[:, :-kv_heads].float()
        if norms is not None:
            both = both * torch.rsqrt(both.square().mean(-1, keepdim=True) + norms.eps)
            both[:, :-kv_heads] *= norms.query.float() + norms.offset
            both[:, -kv_heads:] *= norms.key.float() + norms.offset
        if rotary is not None:
            both = turn(both, rotary[batch.positions])
        qkv[:, :-kv_heads] = both
        return qkv

    def rotate_and_cache(
        self,
        qkv: Tensor,
        cache: Tensor,
        batch: Batch,
        rotary: Tensor | None,
        norms: HeadNorms | None,
        scales: tuple[float, float] = (1.0, 1.0),
    ) -> Tensor:
        """`rotate`, then store the keys and values, and return the queries.

        A cache of a narrower type gets them divided by their `scales`, and clamped to its range.
        """
        kv_heads = cache.shape[1]
        qkv = self.rotate(qkv, kv_heads, batch, rotary, norms)
        new = qkv[:, -2 * kv_heads :].unflatten(1, (2, kv_heads)).permute(1, 2, 0, 3)
        if cache.dtype != qkv.dtype:
            scaled = torch.stack([new[0].float() / scales[0], new[1].float() / scales[1]])
            most = torch.finfo(cache.dtype).max
            new = scaled.clamp(-most, most).to(cache.dtype)
        cache[:, :, batch.cache_index // batch.block_size, batch.cache_index % batch.block_size] = (
            new
        )
        return qkv[:, : -2 * kv_heads]

    def attend_packed(self, qkv: Tensor, kv_heads: int, batch: Batch, scale: float) -> Tensor:
        """Attention of each token to the whole of its text. The texts lie end to end in `qkv`."""
        heads, first = qkv.shape[1] - 2 * kv_heads, 0
        out = qkv.new_zeros(len(qkv), heads, qkv.shape[2])
        for count, run in groupby(batch.counts.tolist()):  # neighbours of one length go together
            tokens = slice(first, first := first + count * len(list(run)))
            texts = qkv[tokens].unflatten(0, (-1, count)).transpose(1, 2)
            q, k, v = texts.split([heads, kv_heads, kv_heads], dim=1)
            result = F.scaled_dot_product_attention(q, k, v, scale=scale, enable_gqa=True)
            out[tokens] = result.transpose(1, 2).flatten(0, 1)
        return out

    def attend(
        self,
        query: Tensor,
        cache: Tensor,
        batch: Batch,
        scale: float,
        window: int | None,
        soft_cap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Causal attention of [tokens, heads, head_dim] queries to their last `window` keys.

        A `soft_cap` turns each score into `soft_cap * tanh(score / soft_cap)`. `sinks` has one more
        score for each head, which takes its share of the softmax and adds no value.
        """
        out, is_plain = query.new_zeros(query.shape), soft_cap is None and sinks is None
        attention = partial(F.scaled_dot_product_attention, scale=scale)
        _, kv_heads, _, block_size, head_dim = cache.shape
        for tokens, index in batch.spans:
            count = tokens.stop - tokens.start
            if window:
                index = index[-(window + count - 1) :]
            cached = cache[:, :, index // block_size, index % block_size]
            keys, values = cached.to(query.dtype)[:, None]
            if count == 1 and is_plain:  # a group's heads stand in for queries, with no mask
                grouped = query[tokens].view(1, kv_heads, -1, head_dim)
                out[tokens] = attention(grouped, keys, values).reshape(1, -1, head_dim)
                continue
            place = torch.arange(len(index), device=index.device)
            distance = place[-count:, None] - place
            visible = (distance >= 0) & (distance < (window or len(index)))
            queries = query[None, tokens].transpose(1, 2)
            if is_plain:
                result = attention(queries, keys, values, visible, enable_gqa=True)
            else:
                result = _attend_in_full(queries, keys, values, visible, scale, soft_cap, sinks)
            out[tokens] = result[0].transpose(0, 1)
        return out

    def attend_latents(
        self, query: Tensor, cache: Tensor, batch: Batch, scale: float, latent: int
    ) -> Tensor:
        """`cache` is [blocks, block_size, dim]: keys that begin with their `latent` values."""
        return self.attend(query, cache.expand(2, 1, -1, -1, -1), batch, scale, None)[..., :latent]

    convolve = staticmethod(recurrent.convolve)
    gated_delta = staticmethod(recurrent.gated_delta)
    penalize = staticmethod(sampling.penalize)
    sample = staticmethod(sampling.sample)
    score = staticmethod(sampling.score)


def _attend_in_full(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    visible: Tensor,
    scale: float,
    soft_cap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Attention with every score written out. The tensors are [1, heads, tokens, head_dim]."""
    grouped = queries.float().unflatten(1, (keys.shape[1], -1))
    scores = (grouped @ keys.float()[:, :, None].mT).flatten(1, 2) * scale
    if soft_cap is not None:
        scores = soft_cap * torch.tanh(scores / soft_cap)
    scores = scores.masked_fill(~visible, -torch.inf)
    total = scores.logsumexp(dim=-1, keepdim=True)
    if sinks is not None:
        total = torch.logaddexp(total, sinks.float()[:, None, None])
    weights = (scores - total).exp().unflatten(1, (keys.shape[1], -1))
    return (weights @ values.float()[:, :, None]).flatten(1, 2).to(queries.dtype)
