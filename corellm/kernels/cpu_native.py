"""Calls the kernels in native/. What they are not sure to read correctly goes to torch."""

import ctypes

import numpy as np
import torch
from torch import Tensor

from corellm.kernels.batch import Batch
from corellm.kernels.cpu import CpuKernels
from corellm.kernels.experts import Choice, Routes
from corellm.kernels.recurrent import DeltaRule
from corellm.kernels.reference import Gain, HeadNorms
from corellm.kernels.sampling import Draws, RowScores, truncate

_PLAIN, _ADDED, _GATED, _FLOAT32 = range(4)
_MOST_DIM, _MOST_STATE_DIM = 576, 256
_MOST_ALTERNATIVES = 64  # The kernel keeps them in order by insertion.


def _address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


class NativeKernels(CpuKernels):
    """Products of more than `most_rows` rows go to torch's libraries."""

    def __init__(self, library: ctypes.CDLL, dtype: torch.dtype, most_rows: float) -> None:
        self._c, self._dtype, self._most_rows = library, dtype, most_rows

    def _is(self, tensor: Tensor | None, *shape: int) -> bool:
        return tensor is None or (
            tensor.shape == shape and tensor.dtype is self._dtype and tensor.is_contiguous()
        )

    def _is_by_block(self, cache: Tensor) -> bool:
        blocks = cache.permute(2, 0, 1, 3, 4)
        return self._is(blocks, *blocks.shape)

    def _product(
        self,
        ending: int,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        norm: Gain | None = None,
        out: Tensor | None = None,
    ) -> Tensor | None:
        rows, (outputs, inputs) = x.shape[0], weight.shape
        gain, eps = norm or (None, 0)
        if not (
            rows <= self._most_rows
            and inputs
            and self._is(x := x.contiguous(), rows, inputs)
            and self._is(weight, outputs, inputs)
            and (bias is None or self._is(bias, outputs))
            and (gain is None or self._is(gain, inputs))
            and (out is None or self._is(out, rows, outputs))
        ):
            return None
        outputs //= 2 if ending == _GATED else 1
        if out is None:
            out = x.new_empty((rows, outputs), dtype=torch.float32 if ending == _FLOAT32 else None)
        scratch = None if gain is None else torch.empty_like(x)
        self._c.linear(
            out.data_ptr(), x.data_ptr(), weight.data_ptr(), _address(bias), _address(gain),
            _address(scratch), eps, rows, inputs, outputs, ending, torch.get_num_threads(),
        )  # fmt: skip
        return out

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        y = self._product(_PLAIN, x, weight, bias)
        return super().linear(x, weight, bias) if y is None else y

    def project(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        norm: Gain | None,
        gate: str | None,
        offset: float = 0.0,
    ) -> Tensor:
        if norm is not None and offset:
            x, norm = self.rms_norm(x, *norm, offset), None
        y = None
        if gate is None or (gate in ("silu", "swish") and bias is None):
            y = self._product(_GATED if gate else _PLAIN, x, weight, bias, norm)
        return super().project(x, weight, bias, norm, gate) if y is None else y

    def add_product(self, residual: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        if x.untyped_storage().data_ptr() == residual.untyped_storage().data_ptr():
            x = x.clone()  # or results would overwrite inputs that are yet to be read
        if self._product(_ADDED, x, weight, out=residual) is None:
            return super().add_product(residual, x, weight)
        return residual

    def logits(self, x: Tensor, weight: Tensor) -> Tensor:
        y = self._product(_FLOAT32, x, weight)
        return super().logits(x, weight) if y is None else y

    def choose(  # type: ignore[override]
        self, logits: Tensor, choice: Choice, bias: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        logits = logits.contiguous()
        weights = logits.new_empty(len(logits), choice.top_k)
        chosen = torch.empty_like(weights, dtype=torch.int64)
        self._c.choose_experts(
            chosen.data_ptr(), weights.data_ptr(), logits.data_ptr(), _address(bias), choice.scale,
            *logits.shape, choice.top_k, choice.is_sigmoid, choice.normalize, choice.groups,
            choice.top_groups,
        )  # fmt: skip
        return chosen, weights

    def routed_product(self, x: Tensor, weight: Tensor, routes: Routes, gate: str | None) -> Tensor:
        pairs, gated = len(routes.experts), gate in ("silu", "swish")
        if not (0 < pairs <= self._most_rows * routes.count and weight.numel()):
            return super().routed_product(x, weight, routes, gate)
        y = x.new_empty(pairs, len(weight) // routes.count // (1 + gated))
        self._c.routed(
            y.data_ptr(), x.data_ptr(), weight.data_ptr(), routes.experts.data_ptr(), routes.count,
            pairs // len(x), pairs, x.shape[1], y.shape[1], _GATED if gated else _PLAIN,
            torch.get_num_threads(),
        )  # fmt: skip
        return y if gate is None or gated else self.gate(y, gate)

    def combine(self, out: Tensor, y: Tensor, weights: Tensor, routes: Routes) -> Tensor:
        self._c.combine(
            out.data_ptr(), y.data_ptr(), weights.data_ptr(), routes.experts.data_ptr(),
            routes.count, weights.shape[1], *out.shape, torch.get_num_threads(),
        )  # fmt: skip
        return out

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, offset: float = 0.0) -> Tensor:
        width = x.shape[-1]
        if not (width and x.dtype is self._dtype and self._is(weight, width)):
            return super().rms_norm(x, weight, eps, offset)
        out = torch.empty_like(x := x.contiguous())
        self._c.rms_norm(
            out.data_ptr(), x.data_ptr(), weight.data_ptr(), eps, offset,
            x.numel() // width, width, torch.get_num_threads(),
        )  # fmt: skip
        return out

    def rotate_and_cache(
        self,
        qkv: Tensor,
        cache: Tensor,
        batch: Batch,
        rotary: Tensor | None,
        norms: HeadNorms | None,
        scales: tuple[float, float] = (1.0, 1.0),
    ) -> Tensor:
        (_, kv_heads, _, block_size, dim), heads = cache.shape, qkv.shape[1] - 2 * cache.shape[1]
        gains = (None, None) if norms is None else (norms.query, norms.key)
        if not (
            heads > 0
            and self._is(qkv := qkv.contiguous(), batch.slots.shape[0], heads + 2 * kv_heads, dim)
            and self._is_by_block(cache)
            and (norms is None or (self._is(norms.query, dim) and self._is(norms.key, dim)))
            and (rotary is None or _is_table(rotary, dim, batch._longest))
        ):
            return super().rotate_and_cache(qkv, cache, batch, rotary, norms, scales)
        index, positions, _ = batch._packed
        self._c.rotate_and_cache(
            qkv.data_ptr(), cache.data_ptr(), index.data_ptr(), positions.data_ptr(),
            _address(rotary), _address(gains[0]), _address(gains[1]), norms.eps if norms else 0,
            norms.offset if norms else 0,
            qkv.shape[0], heads, kv_heads, block_size, dim,
            0 if rotary is None else rotary.shape[1] // 2, torch.get_num_threads(),
        )  # fmt: skip
        return qkv.narrow(1, 0, heads)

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
        (_, kv_heads, _, _, dim), (tokens, heads, _) = cache.shape, query.shape
        table, (stride, *rest) = batch.block_table, query.stride()
        if not (
            query.dtype is self._dtype
            and rest == [dim, 1]
            and dim <= _MOST_DIM
            and heads % kv_heads == 0
            and tokens == batch._num_tokens
            and self._is_by_block(cache if cache.stride(0) else cache[:1])  # Latents are both.
            and table.dtype is torch.int32
        ):
            return super().attend(query, cache, batch, scale, window, soft_cap, sinks)
        sinks = None if sinks is None else sinks.float().contiguous()
        out, (_, positions, slots) = query.new_empty((tokens, heads, dim)), batch._packed
        self._c.attend(
            out.data_ptr(), query.data_ptr(), cache.data_ptr(), batch.bounds.data_ptr(),
            slots.data_ptr(), positions.data_ptr(), table.data_ptr(), _address(sinks),
            scale, soft_cap or 0, window or 0, len(batch.counts), stride, heads, kv_heads, dim,
            table.stride(0), batch.block_size, cache.stride(2), cache.stride(0),
            torch.get_num_threads(),
        )  # fmt: skip
        return out

    def convolve(  # type: ignore[override]
        self, x: Tensor, weight: Tensor, ring: Tensor, batch: Batch, silu: bool
    ) -> Tensor:
        if len(x) != batch._num_tokens:
            return super().convolve(x, weight, ring, batch, silu)
        out, (rows, positions, _) = x.new_empty(x.shape), batch._packed
        self._c.convolve(
            *map(_address, (out, x, weight, ring, batch.bounds, positions, rows)),
            len(batch.counts), x.stride(0), ring.stride(0), ring.shape[1], *weight.shape, silu,
            torch.get_num_threads(),
        )  # fmt: skip
        return out

    def gated_delta(  # type: ignore[override]
        self, qkv: Tensor, gates: Tensor, rule: DeltaRule, batch: Batch
    ) -> Tensor:
        (states, drafts, *weights, key_heads), (rows, positions, _) = rule, batch._packed
        _, heads, *dims = states.shape
        if states.dtype is not torch.float32 or max(dims) > _MOST_STATE_DIM:
            return super().gated_delta(qkv, gates, rule, batch)
        out = qkv.new_zeros(len(qkv), heads * dims[1])
        places = batch.bounds, positions, rows, batch.num_absorbed, batch.num_known
        self._c.gated_delta(
            *map(_address, (out, qkv, gates, states, drafts, *weights, *places)),
            len(batch.counts), gates.stride(0), states.stride(0), drafts.stride(0), drafts.shape[1],
            key_heads, heads, *dims, torch.get_num_threads(),
        )  # fmt: skip
        return out

    def sample(self, logits: Tensor, draws: Draws, known: int) -> Tensor:  # type: ignore[override]
        options, logits = draws.on_host(), logits.float().contiguous()
        if options["top_k"].any() or (options["min_p_gap"] < np.inf).any():
            logits = torch.stack([*map(truncate, logits[:, :known], options)])
        columns = [torch.tensor(options[name].copy()) for name in ("temperature", "top_p", "seed")]
        out = torch.empty(len(logits), dtype=torch.int64)
        tensors = out, logits, *columns, draws.positions.long().contiguous()
        sizes = *logits.shape, known, torch.get_num_threads()
        self._c.sample(*(tensor.data_ptr() for tensor in tensors), *sizes)
        return out

    def score(  # type: ignore[override]
        self, logits: Tensor, tokens: Tensor, alternatives: int, wanted: Tensor | None
    ) -> RowScores:
        (rows, size), most = logits.shape, min(alternatives, logits.shape[1])
        if most > _MOST_ALTERNATIVES or not rows or tokens.max() >= size:
            return super().score(logits, tokens, alternatives, wanted)
        ids = tokens.long().clamp(min=0)[:, None].repeat(1, 1 + most)
        logprobs = torch.empty(ids.shape, dtype=torch.float32)
        ranks = torch.empty(rows, dtype=torch.int32)
        tensors = ids, logprobs, ranks, logits.float().contiguous()
        self._c.score(*(t.data_ptr() for t in tensors), rows, size, most, torch.get_num_threads())
        return RowScores(ids, logprobs, ranks)


def _is_table(rotary: Tensor, dim: int, length: int) -> bool:
    rows, width = rotary.shape
    return (
        rotary.dtype is torch.float32 and rotary.is_contiguous() and width <= dim and rows >= length
    )
