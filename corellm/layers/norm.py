"""The RMS norm."""

from typing import TypeGuard

from torch import Tensor, nn

from corellm.layers.context import LayerContext


class RMSNorm(nn.Module):
    _offset = 0.0

    def __init__(self, context: LayerContext, size: int, eps: float) -> None:
        super().__init__()
        self.weight = context.parameter(size)
        self.eps = eps
        self._kernels = context._kernels

    def forward(self, x: Tensor) -> Tensor:
        return self._kernels.rms_norm(x, self.weight, self.eps, self._offset)


class ZeroCenteredRMSNorm(RMSNorm):
    """Multiplies by 1 + `weight`, as Gemma's norms do. That sum is never rounded to 16 bits."""

    _offset = 1.0


class GatedRMSNorm(RMSNorm):
    """Takes [tokens, heads * size]. Each head gets the norm, times the SiLU of its `gate`."""

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:  # type: ignore[override]
        if x.ndim != 2 or x.shape[1] % len(self.weight) or gate.shape != x.shape:
            raise RuntimeError(
                f"The norm takes two tensors of [tokens, heads * {len(self.weight)}], and got "
                f"{list(x.shape)} and {list(gate.shape)}."
            )
        return self._kernels.gated_norm(x, gate, self.weight, self.eps)


def is_plain(norm: object) -> TypeGuard[RMSNorm]:
    """Whether `norm` is one of our own, unchanged, so that a fused kernel may stand in for it."""
    if not isinstance(norm, RMSNorm) or type(norm) not in (RMSNorm, ZeroCenteredRMSNorm):
        return False
    return not ("forward" in vars(norm) or norm._forward_hooks or norm._forward_pre_hooks)
