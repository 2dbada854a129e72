"""What a layer needs to know as it is built."""

from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import nn

from corellm.kernels import Kernels, kernels_for
from corellm.layers.parallel import Group
from corellm.plugins import AttentionBackend


@dataclass(frozen=True)
class LayerContext:
    """A model passes this on to each of its layers."""

    device: torch.device
    dtype: torch.dtype
    max_model_len: int
    group: Group = field(default_factory=Group)
    deterministic: bool = False
    """Whether no result may depend on what shares a step."""
    _attention_backend: AttentionBackend | None = None

    @cached_property
    def _kernels(self) -> Kernels:
        return kernels_for(self.device, self.dtype, self.deterministic)

    def parameter(self, *shape: int) -> nn.Parameter:
        """An uninitialized parameter, which the checkpoint must fill."""
        data = torch.empty(shape, device=self.device, dtype=self.dtype)
        return nn.Parameter(data, requires_grad=False)
