"""A head is one layer on top of the target. From a position's hidden state and the token that
follows it, the head predicts the next position's state, and from that the token after."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from corellm.layers import Batch, CausalLM, LayerContext, OutputHead
from corellm.plugins import DraftRuntime, EngineInfo


class Head(CausalLM):
    """A subclass gives `predict`. It shares the target's tables, unless it has its own."""

    def __init__(
        self, context: LayerContext, engine: EngineInfo, runtime: DraftRuntime, hidden: int
    ) -> None:
        super().__init__(context, None)
        self._context, self._runtime, self._last_id = context, runtime, engine.vocab_size - 1
        self.states = torch.zeros(
            engine.max_num_batched_tokens, hidden, dtype=context.dtype, device=context.device
        )
        """The hidden state of each token of the next pass. CUDA graphs read it from here."""
        self.choices = engine.vocab_size
        self.only_caches = False
        """Whether nothing reads this pass's result, so that it may end once its KV is stored."""

    def share_embedding(self) -> None:
        table = self._runtime.whole_weight(self._target_layer("model.embed_tokens"))
        self.embed_tokens = lambda ids: F.embedding(ids, table)

    def share_output_head(self) -> None:
        head = OutputHead(self._context, 1, 1)
        head.weight = nn.Parameter(self._runtime.whole_weight(self._target_layer("lm_head")), False)
        self.lm_head = head.forward  # type: ignore[assignment]

    def _target_layer(self, name: str) -> nn.Module:
        try:
            return self._runtime.target.get_submodule(name)
        except AttributeError:
            raise ValueError(
                f"speculative_config: a head needs the target's {name}, and "
                f"{type(self._runtime.target).__name__} has none."
            ) from None

    def read(self, outputs: Mapping[str, Tensor]) -> Tensor:
        """The states that a step of the target gives."""
        return outputs["hidden"]

    def embed(self, token_ids: Tensor) -> Tensor:
        return self.states[: len(token_ids)].clone()

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        following = self._runtime.tokens[batch.slots, batch.positions + 1].clamp(0, self._last_id)
        return self.predict(x, self.embed_tokens(following), batch)

    def predict(self, states: Tensor, embedded: Tensor, batch: Batch) -> Tensor:
        raise NotImplementedError

    def logits(self, hidden: Tensor) -> Tensor:
        return self.lm_head(hidden)
