"""Leads transformers' attention calls to whoever is running the model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import transformers
from torch import Tensor, nn

IMPLEMENTATION = "corellm"
"""It has no mask function, so transformers builds no mask for it."""


@dataclass(frozen=True)
class Call:
    """The tensors are [tokens, heads, head_dim]."""

    index: int
    """Among the calls of one pass. A module that is called twice needs two caches."""
    module: nn.Module
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Any
    keywords: dict[str, Any]


class Route:
    """Runs the body of one model, whose modules all point to this."""

    def __init__(self, body: nn.Module) -> None:
        self._attend: Callable[[Call], Tensor] | None = None
        self._calls = 0
        for module in body.modules():
            module._corellm_route = self  # type: ignore[assignment]

    def run(
        self,
        body: nn.Module,
        attend: Callable[[Call], Tensor],
        token_ids: Tensor,
        positions: Tensor,
        **keywords: Any,
    ) -> Any:
        """Run the tokens as a batch of one. `attend` returns [tokens, heads, head_dim]."""
        self._attend, self._calls = attend, 0
        try:
            return body(
                input_ids=token_ids[None], position_ids=positions[None], use_cache=False, **keywords
            )
        finally:
            self._attend = None


def attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **keywords: Any
) -> tuple[Tensor, None]:
    route = module._corellm_route
    query, key, value = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    call = Call(route._calls, module, query, key, value, attention_mask, keywords)
    route._calls += 1
    return route._attend(call)[None], None


transformers.AttentionInterface.register(IMPLEMENTATION, attention)
