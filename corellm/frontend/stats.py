"""An engine's metrics, under vLLM's names."""

import collections
import copy
import time
from collections.abc import Iterator

from corellm.core.engine import Engine
from corellm.frontend.results import Result
from corellm.metrics import Counter, Gauge, Metric, Vector, _latency_histogram
from corellm.outputs import CompletionOutput

_TOTALS = (
    "prompt_tokens",
    "generation_tokens",
    "prefix_cache_queries",
    "prefix_cache_hits",
    "num_preemptions",
    "foreseen_tokens",
    "foreseen_tokens_accepted",
)


def engine_metrics(engine: Engine) -> Iterator[Metric]:
    scheduler, cache = engine.scheduler, engine.scheduler.cache
    yield Gauge("corellm:num_requests_running", len(scheduler.running))
    yield Gauge("corellm:num_requests_waiting", len(scheduler.waiting))
    yield Gauge("corellm:kv_cache_usage_perc", 1 - cache.num_free / cache.num_blocks)
    yield Gauge("corellm:kv_cache_blocks", cache.num_blocks)
    for name in _TOTALS:
        yield Counter(f"corellm:{name}", scheduler.totals[name])
    yield copy.deepcopy(engine.between_tokens)
    if drafting := engine.drafting:
        yield Counter("corellm:spec_decode_num_drafts", drafting.verifications)
        yield Counter("corellm:spec_decode_num_draft_tokens", drafting.drafted)
        yield Counter("corellm:spec_decode_num_accepted_tokens", sum(drafting.accepted))
        yield Vector("corellm:spec_decode_num_accepted_tokens_per_pos", list(drafting.accepted))


class RequestStats:
    """What only the front end sees: stop strings, and the time since a request arrived."""

    def __init__(self) -> None:
        self._ended = collections.Counter(dict.fromkeys(["stop", "length", "abort", "error"], 0))
        self._first_token = _latency_histogram("time_to_first_token")
        self._whole = _latency_histogram("e2e_request_latency")

    def record(self, result: Result, completion: CompletionOutput) -> None:
        self._ended[completion.finish_reason or ""] += 1
        if not result.unfinished and not result.ended and result.first_token_at is not None:
            self._first_token.observe(result.first_token_at - result.arrived)
            self._whole.observe(time.monotonic() - result.arrived)

    def collect(self) -> Iterator[Metric]:
        for reason, count in self._ended.items():
            yield Counter("corellm:request_success", count, labels={"finished_reason": reason})
        yield from copy.deepcopy([self._first_token, self._whole])
