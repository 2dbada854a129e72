"""What the engine asks of a model."""

from typing import Any, ClassVar

from torch import Tensor, nn

from corellm.kernels.batch import Batch
from corellm.layers.context import LayerContext


class Model(nn.Module):
    """The base of CausalLM and Encoder. The engine builds a class as `Class(context, config)`.

    Name modules and parameters as the checkpoint does. A checkpoint that was saved without its
    head, and so lacks the first part of each name, loads too.
    """

    ignored_weights: ClassVar[tuple[str, ...]] = (r".*\.rotary_emb\.inv_freq",)
    """Patterns for the checkpoint's tensors that may go unused. Any other is an error."""

    def __init__(self, context: LayerContext, config: Any) -> None:
        super().__init__()

    def rename_weight(self, name: str) -> str:
        """The name that a stored tensor has in this model."""
        return name

    def convert_weight(self, name: str, tensor: Tensor) -> Tensor:
        """A whole stored tensor, by its name in this model, in the layout that its layer takes."""
        return tensor

    def embed(self, token_ids: Tensor) -> Tensor:
        """[tokens] to [tokens, hidden]."""
        raise NotImplementedError(f"{type(self).__name__} must override embed")

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        """Embeddings, which it may overwrite, to final hidden states. CUDA graphs capture this."""
        raise NotImplementedError(f"{type(self).__name__} must override forward")

    def classify(self, hidden: Tensor) -> Tensor:
        """[rows, hidden] to [rows, labels], for a checkpoint that classifies."""
        return self.score(hidden)  # type: ignore[operator]


class Encoder(Model):
    """A model whose tokens all see one another, through `Attention(causal=False)`.

    It embeds or classifies. Each text runs whole, in one step, and keeps no KV.
    """
