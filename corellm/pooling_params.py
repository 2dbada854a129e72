"""How one text is embedded or classified."""

from dataclasses import dataclass, replace
from typing import Literal, Self

from corellm._options import check_fields

__all__ = ["PoolingParams", "PoolingTask"]

PoolingTask = Literal["embed", "classify", "score", "token_embed", "token_classify"]


@dataclass(kw_only=True)
class PoolingParams:
    """What is left unset comes from the engine's `pooler_config`, and then from the model."""

    task: PoolingTask | None = None
    dimensions: int | None = None
    """Keep this many of an embedding's first values, before any normalization."""
    normalize: bool | None = None
    use_activation: bool | None = None
    """False gives a classifier's logits, or an embedding that is not normalized."""
    truncate_prompt_tokens: int | None = None
    """Cut a text to this many tokens, special ones included. -1 is `max_model_len`."""

    def __post_init__(self) -> None:
        check_fields(self)
        if self.dimensions is not None and self.dimensions < 1:
            raise ValueError(f"dimensions must be at least 1, got {self.dimensions}.")
        keep = self.truncate_prompt_tokens
        if keep is not None and keep < 1 and keep != -1:
            raise ValueError("truncate_prompt_tokens must be above 0, or -1 for what fits.")

    def clone(self) -> Self:
        return replace(self)
