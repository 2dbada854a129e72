from torch import Tensor, nn

from corellm.layers.context import LayerContext


class RMSNorm(nn.Module):
    def __init__(self, context: LayerContext, size: int, eps: float) -> None:
        super().__init__()
        self.weight = context.parameter(size)
        self.eps = eps
        self._kernels = context._kernels

    def forward(self, x: Tensor) -> Tensor:
        return self._kernels.rms_norm(x, self.weight, self.eps)

    def _is_plain(self) -> bool:
        """Whether a fused kernel may stand in for a call of this."""
        is_changed = type(self) is not RMSNorm or "forward" in self.__dict__
        return not (is_changed or self._forward_hooks or self._forward_pre_hooks)
