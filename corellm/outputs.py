"""What a request returns."""

import builtins
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from corellm.sampling_params import SamplingParams

if TYPE_CHECKING:
    from torch import Tensor

__all__ = [
    "ClassificationOutput",
    "ClassificationRequestOutput",
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "Logprob",
    "PoolingOutput",
    "PoolingRequestOutput",
    "RequestMetrics",
    "RequestOutput",
    "ScoringOutput",
    "ScoringRequestOutput",
]


@dataclass
class Logprob:
    """A token's log-probability under the model, before any sampling option."""

    logprob: float
    rank: int | None = None
    """1 for the most likely token."""
    decoded_token: str | None = None
    bytes: builtins.bytes | None = None
    """The token's own bytes, which may be only part of a character."""


SampleLogprobs = list[dict[int, Logprob]]
PromptLogprobs = list[dict[int, Logprob] | None]


@dataclass
class CompletionOutput:
    """One of a request's `n` completions."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None = None
    logprobs: list[dict[int, Logprob]] | None = None
    finish_reason: str | None = None
    """One of "stop", "length", "abort" and "error", or None while it runs."""
    stop_reason: int | str | None = None
    """The stop string or stop token id that ended it. None for the model's own end token."""
    error: str | None = None
    plugin_fields: dict[str, Any] = field(default_factory=dict)
    """What plugins added. Each also reads as an attribute."""

    def finished(self) -> bool:
        return self.finish_reason is not None

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)["plugin_fields"][name]
        except KeyError:
            raise AttributeError(f"CompletionOutput has no field {name!r}") from None


@dataclass
class RequestMetrics:
    """A request's outputs share this. Each `_ts` is of `time.monotonic()`, or 0 until then."""

    arrival_time: float = 0.0
    """Of `time.time()`, once the prompt was tokenized."""
    queued_ts: float = 0.0
    scheduled_ts: float = 0.0
    first_token_ts: float = 0.0
    last_token_ts: float = 0.0
    first_token_latency: float = 0.0
    num_generation_tokens: int = 0

    def durations(self) -> dict[str, float]:
        """The seconds spent in each phase so far. It is empty before the first token."""
        if not self.first_token_ts:
            return {}
        return {
            "queue": self.scheduled_ts - self.queued_ts,
            "prefill": self.first_token_ts - self.scheduled_ts,
            "decode": self.last_token_ts - self.first_token_ts,
            "inference": self.last_token_ts - self.scheduled_ts,
        }


@dataclass
class RequestOutput:
    """The result of one prompt."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int = 0
    sampling_params: SamplingParams | None = field(default=None, repr=False)
    """The settings that applied, with the model's defaults and `max_tokens` filled in."""
    plugin_fields: dict[str, Any] = field(default_factory=dict)
    """The plugins' keywords of `generate`. Each also reads as an attribute."""
    metrics: RequestMetrics | None = field(default=None, repr=False, compare=False)

    @property
    def error(self) -> str | None:
        """Why the request failed, if one of its completions did."""
        return next((output.error for output in self.outputs if output.error), None)

    def __getitem__(self, key: str) -> Any:
        """nano-vLLM's spelling: `result["text"]` and `result["token_ids"]`."""
        if key not in ("text", "token_ids"):
            raise KeyError(f"{key!r}: a result has the keys 'text' and 'token_ids'")
        return getattr(self.outputs[0], key)

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)["plugin_fields"][name]
        except KeyError:
            raise AttributeError(f"RequestOutput has no field {name!r}") from None


@dataclass
class PoolingOutput:
    data: "Tensor"
    """float32, on the CPU: a vector, or one for each token."""


@dataclass
class EmbeddingOutput:
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass
class ClassificationOutput:
    probs: list[float]

    @property
    def num_classes(self) -> int:
        return len(self.probs)


@dataclass
class ScoringOutput:
    score: float


T = TypeVar("T")


@dataclass
class PoolingRequestOutput(Generic[T]):
    """The result of one text or pair. If it failed, `error` says why and `outputs` is None."""

    request_id: str
    outputs: T
    prompt_token_ids: list[int]
    num_cached_tokens: int = 0
    finished: bool = True
    error: str | None = None


class EmbeddingRequestOutput(PoolingRequestOutput[EmbeddingOutput]):
    """What `embed` returns."""


class ClassificationRequestOutput(PoolingRequestOutput[ClassificationOutput]):
    """What `classify` returns."""


class ScoringRequestOutput(PoolingRequestOutput[ScoringOutput]):
    """What `score` returns."""
