"""The contract for plugins that propose draft tokens."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from corellm.plugins.protocols import ModelExtension, RequestView

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor

Builder = Callable[[Any, Any, Mapping[str, Sequence[int]] | None], Any]
"""From a LayerContext, a config and the stored tensors' shapes, if there are any, to a CausalLM."""


class DraftModel(Protocol):
    """A second model on rank 0, with its own graphs, and its own KV under the target's blocks."""

    config: Any

    @property
    def tokenizer(self) -> Any:
        """Its own tokenizer, loaded on first use."""

    def forward(
        self, slots: np.ndarray, starts: np.ndarray, counts: np.ndarray, shift: int = 0
    ) -> Tensor:
        """Run `counts[i]` tokens of `slots[i]`, and return their [sum(counts), hidden] states.

        The first is at position `min(starts[i], lengths[slots[i]] - 1 + shift)`, found on the
        device. A call takes `max_num_batched_tokens` at most. The next call overwrites the result.
        """

    def logits(self, hidden: Tensor) -> Tensor:
        """Return float32 logits for some of those states."""


class DraftRuntime(Protocol):
    """The device state that a proposer works on."""

    tokens: Tensor
    """int32 [slots, width]: each slot's tokens. Past its length is the proposer's scratch."""
    lengths: Tensor
    """int64 [slots]: each slot's true length, with the latest step's tokens in it."""

    target: Any
    """Rank 0's part of the model. A hook on one of its layers may fill `Batch.outputs`."""

    def load_model(
        self,
        model: str | None,
        revision: str | None = None,
        build: Builder | None = None,
        extension: ModelExtension | None = None,
    ) -> DraftModel:
        """Load a folder or hub id of any registered architecture. Call this from `attach`.

        With `build`, the model is the one that it returns. None then names the target's own files.
        With an `extension`, the model has graphs for it off and on. It gets `wants` and `bind`.
        """

    def whole_weight(self, layer: Any) -> Tensor:
        """The target's embedding or output head. With several ranks, it is read again."""

    def sample(self, logits: Tensor, slots: np.ndarray, positions: Tensor) -> Tensor:
        """Pick the tokens that follow `positions`, with the settings and noise of the target."""


@dataclass(frozen=True)
class DraftStep:
    """The step that the target has just sampled. Its result is on the device only."""

    requests: Sequence[RequestView]
    slots: np.ndarray
    starts: np.ndarray
    """Where each request's tokens began: exact inside a prompt, an upper bound after it."""
    counts: np.ndarray
    """How many tokens each request ran, drafts included."""
    sampled: np.ndarray
    """bool: False for a chunk in mid-prompt, which gets no drafts."""
    num_drafts: int
    """What `Proposer.plan` returned for this step."""
    replaced: Sequence[int] = ()
    """The rows whose drafts came from `RequestHandler.foresee`, and not from the proposer."""
    outputs: Mapping[str, Tensor] = field(default_factory=dict)
    """By token, until the next step: the "hidden" states, and what is in `Batch.outputs`."""
    positions: Any = None
    """int64 on the device: the true position of each of those tokens."""


class Proposer:
    """Guesses the next tokens. The engine keeps a guess only if it equals the target's sample."""

    max_drafts: int = 1
    reads_next_token: bool = False
    """Whether its KV at a position depends on the next token. A prefix hit then matches it too."""

    def attach(self, runtime: DraftRuntime) -> None:
        """Load and allocate. The KV pool gets the memory that is left."""

    def plan(self, requests: Sequence[RequestView]) -> int:
        """How many drafts, up to `max_drafts`, to propose once these requests' step has run."""
        return self.max_drafts

    def propose(self, step: DraftStep) -> Tensor | None:
        """Return [step.sampled.sum(), step.num_drafts] token ids on the device.

        A -1 ends a request's drafts early, and None stands for no drafts at all. This is called
        after every step, even one that plans no drafts. Do not wait for the device.
        """
        raise NotImplementedError(f"{type(self).__name__} must override propose")

    def observe(self, request: RequestView, drafted: int, accepted: int) -> None:
        """Learn how many of a request's drafts one step verified, and how many it kept."""
