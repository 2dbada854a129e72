"""A sequence inside the engine, and the messages that go in and come out."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from corellm.sampling_params import SamplingParams


def as_int32(token_ids: Sequence[int]) -> np.ndarray:
    """Three times as fast as `np.array`. Raises struct.error for an id that does not fit."""
    return np.frombuffer(struct.pack(f"{len(token_ids)}i", *token_ids), np.int32)


@dataclass
class NewRequest:
    """One choice of one prompt, checked and with every default resolved."""

    id: int
    prompt: list[int]
    params: SamplingParams
    seed: tuple[int, int]
    """Two int32 that key this choice's sampling noise."""
    stop_token_ids: frozenset[int] = frozenset()
    bad_words: list[list[int]] = field(default_factory=list)
    cache_salt: bytes = b""
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    reuses_prefix: bool = True
    per_token: bool = False
    """To a pooling engine: every token's result is wanted, not the pooled one."""
    pair_start: int | None = None
    """Where the second text of a pair begins."""


class Scores(NamedTuple):
    """The log-probabilities at one position: its token's, then those of the most likely."""

    token_ids: list[int]
    logprobs: list[float]
    rank: int


@dataclass(slots=True)
class Update:
    """What one step did for one request."""

    id: int
    token_ids: list[int]
    finish_reason: str | None = None
    error: str | None = None
    num_cached_tokens: int | None = None
    result_fields: dict[str, Any] | None = None
    logprobs: list[Scores] | None = None
    prompt_logprobs: list[Scores] | None = None
    pooled: np.ndarray | None = None
    """float32 [rows, width]: the text's one row, or those of the step's tokens."""

    def fields(self) -> tuple[Any, ...]:
        """The constructor's arguments, which pickle several times faster than the object."""
        first = self.id, self.token_ids, self.finish_reason, self.error, self.num_cached_tokens
        return *first, self.result_fields, self.logprobs, self.prompt_logprobs, self.pooled


class Request:
    """The scheduler's state for one sequence. Plugins see it as a RequestView."""

    def __init__(self, new: NewRequest) -> None:
        self.new = new
        self.id, self.params, self.stop_token_ids = new.id, new.params, new.stop_token_ids
        self.token_ids = list(new.prompt)
        self.num_prompt_tokens = len(new.prompt)
        self.max_length = len(new.prompt) + (new.params.max_tokens or 0)
        self.finish_reason: str | None = None
        self.error: str | None = None
        self.result_fields: dict[str, Any] = {}

        self.slot = -1
        self.blocks: list[int] = []
        self.computed = 0  # tokens whose KV is committed
        self.ahead = 0  # tokens scheduled past those, drafts included
        self.num_drafts = 0  # drafts on the device for its next step; an upper bound in flight
        self.drafts: list[int] = []  # their ids, once the step that made them is committed
        self.plain_until = 0  # below this position, a step of one token needs nothing new
        self.foreseeable = False  # whether a handler may know its next tokens
        self.scored = 0  # prompt positions whose logprobs have been scheduled
        self.to_score = 0 if new.prompt_logprobs is None else len(new.prompt) - 1
        self.vetoed_since: int | None = None
        self.last_token_at: float | None = None

        self.cache_key = new.cache_salt
        self.block_hashes: list[bytes] = []
        self.num_hashed_in_cache = 0  # leading blocks that the prefix cache has been told of
        self.num_cached_tokens: int | None = None  # at its first admission

        self.states: dict[str, Any] = {}  # by the name of the plugin that claimed it
        self.processors: list[str] = []

    @property
    def num_output_tokens(self) -> int:
        return len(self.token_ids) - self.num_prompt_tokens

    def fail(self, message: str) -> None:
        self.error = self.error or message

    def update(self, tokens: list[int]) -> Update:
        cached = self.num_cached_tokens
        return Update(self.id, tokens, self.finish_reason, self.error, cached, self.result_fields)
