"""The operations that have a faster form on a CUDA device."""

import math
from functools import partial

import torch
from torch import Tensor

from corellm.kernels import (
    triton_attention,
    triton_blocks,
    triton_convolution,
    triton_delta,
    triton_experts,
    triton_gate,
    triton_latents,
    triton_packed,
    triton_pointwise,
    triton_routing,
    triton_sampling,
    triton_scores,
)
from corellm.kernels.experts import Routes
from corellm.kernels.reference import Gain, Kernels
from corellm.kernels.triton_blocks import Blocks
from corellm.kernels.triton_matmul import product

_SILU = ("silu", "swish")
_ROUTER_OUTPUTS = 1024  # For so few logits, starting early gains more than cuBLAS would.


class CudaKernels(Kernels):
    tiler = staticmethod(triton_attention.tiler)  # type: ignore[assignment]
    attend = staticmethod(triton_attention.attend)  # type: ignore[assignment]
    attend_packed = staticmethod(triton_packed.attend_packed)  # type: ignore[assignment]
    attend_latents = staticmethod(triton_latents.attend_latents)  # type: ignore[assignment]
    rms_norm = staticmethod(triton_pointwise.rms_norm)  # type: ignore[assignment]
    gated_norm = staticmethod(triton_pointwise.gated_norm)  # type: ignore[assignment]
    rotate_and_cache = staticmethod(triton_pointwise.rotate_and_cache)  # type: ignore[assignment]
    choose = staticmethod(triton_routing.choose)
    routes = staticmethod(triton_routing.routes)  # type: ignore[assignment]
    combine = staticmethod(triton_routing.combine)  # type: ignore[assignment]
    convolve = staticmethod(triton_convolution.convolve)
    gated_delta = staticmethod(triton_delta.gated_delta)
    penalize = staticmethod(triton_sampling.penalize)
    sample = staticmethod(triton_sampling.sample)
    score = staticmethod(triton_scores.score)
    _choose_blocks = staticmethod(triton_blocks.fastest)
    _is_large_gate = staticmethod(triton_gate.suits)
    _head_rows: float = 1  # an output head with larger blocks is left to cuBLAS

    def _blocks(self, x: Tensor, weight: Tensor, gated: bool = False) -> Blocks | None:
        """None for a product that is left to torch, which also reports any mismatch."""
        fits = x.dtype == weight.dtype and x.shape[-1] == weight.shape[1] and x.numel() > 0
        if not fits or not weight.is_contiguous():
            return None
        return self._choose_blocks(x.numel() // x.shape[-1], weight, gated)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.project(x, weight, bias, None, None)

    def project(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        norm: Gain | None,
        gate: str | None,
        offset: float = 0.0,
    ) -> Tensor:
        if gate in _SILU and bias is None and self._is_large_gate(x, weight):
            return triton_gate.gated_product(self.rms_norm(x, *norm, offset) if norm else x, weight)
        blocks = self._blocks(x, weight, gate in _SILU)
        if norm is not None and (blocks is None or blocks.rows > 1):
            x, norm = self.rms_norm(x, *norm, offset), None
        if blocks is None:
            y, gated = super().linear(x, weight, bias), False
        else:
            rows, gated = x.reshape(-1, x.shape[-1]).contiguous(), gate in _SILU
            y = x.new_empty(*x.shape[:-1], len(weight) // (1 + gated))
            product(blocks, rows, weight, y.view(len(rows), -1), bias, norm, gated, offset=offset)
        return y if gate is None or gated else self.gate(y, gate)

    def add_product(self, residual: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        if (blocks := self._blocks(x, weight)) is None:
            return super().add_product(residual, x, weight)
        is_plain = residual.is_contiguous() and residual.shape == (len(x), len(weight))
        overlaps = x.untyped_storage().data_ptr() == residual.untyped_storage().data_ptr()
        if overlaps or not is_plain or x.ndim != 2:
            return residual.add_(self.linear(x, weight))
        return product(blocks, x.contiguous(), weight, residual, adds=True)

    def logits(self, x: Tensor, weight: Tensor) -> Tensor:
        most = math.inf if len(weight) <= _ROUTER_OUTPUTS else self._head_rows
        if (blocks := self._blocks(x, weight)) and x.ndim == 2 and blocks.rows <= most:
            out = x.new_empty(len(x), len(weight), dtype=torch.float32)
            return product(blocks, x.contiguous(), weight, out)
        if x.dtype == torch.float32 or not x.is_cuda:
            return super().linear(x, weight).float()
        return torch.mm(x, weight.t(), out_dtype=torch.float32)

    def routed_product(self, x: Tensor, weight: Tensor, routes: Routes, gate: str | None) -> Tensor:
        y = triton_experts.routed_product(x, weight, routes, gate in _SILU)
        return y if gate is None or gate in _SILU else self.gate(y, gate)

    def gate(self, x: Tensor, activation: str) -> Tensor:
        if activation in _SILU:
            return triton_pointwise.silu_gate(x)
        return super().gate(x, activation)


class InvariantCudaKernels(CudaKernels):
    """Every sum has one order, whatever else is in the step."""

    tiler = staticmethod(partial(triton_attention.tiler, invariant=True))  # type: ignore[assignment]
    attend = staticmethod(partial(triton_attention.attend, invariant=True))  # type: ignore[assignment]
    routes = staticmethod(partial(triton_routing.routes, invariant=True))  # type: ignore[assignment]
    gated_delta = staticmethod(partial(triton_delta.gated_delta, invariant=True))
    _choose_blocks = staticmethod(triton_blocks.invariant)
    _is_large_gate = staticmethod(lambda x, weight: False)
    _head_rows = math.inf
