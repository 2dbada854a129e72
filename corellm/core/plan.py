"""What the scheduler asks of one step."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from corellm.core.request import Request


class Scoring(NamedTuple):
    """Prompt positions that want logprobs: `tokens` of them, from `offset` in the step's `row`."""

    row: int
    offset: int
    tokens: int
    alternatives: int


@dataclass
class Work:
    """All that a rank needs to run a step. The arrays have one entry for each request."""

    slots: np.ndarray
    starts: np.ndarray
    """The position of its first token, or an upper bound, which the device corrects."""
    counts: np.ndarray
    samples: np.ndarray
    """How many of its last tokens yield a sample: 0 in mid-prompt, or else 1 and its drafts."""
    admitted: list[tuple[int, np.ndarray]] = field(default_factory=list)
    """(slot, tokens) for the slots that have a new owner."""
    new_blocks: list[tuple[int, int, list[int]]] = field(default_factory=list)
    """(slot, where in its table they begin, blocks)"""
    scoring: list[Scoring] = field(default_factory=list)
    commands: list[tuple[str, Any]] = field(default_factory=list)
    next_drafts: int = 0
    foreseen: dict[int, list[int]] = field(default_factory=dict)
    """By row: drafts from the host, which replace any that a proposer left on the device."""
    per_token: list[bool] = field(default_factory=list)
    """In a pooling engine, where `samples` is 1 for a text's last chunk: see NewRequest."""
    pair_starts: list[int] = field(default_factory=list)
    """The same."""

    @property
    def is_one_token_each(self) -> bool:
        """Whether each request runs one token and samples the next, with no prompt logprobs."""
        return not self.scoring and self.counts.max() == self.samples.min() == 1


@dataclass
class Plan:
    requests: list[Request]
    admitted: list[Request]
    work: Work
