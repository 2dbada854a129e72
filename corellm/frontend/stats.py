"""An engine's metrics, under vLLM's names."""

import collections
import copy
import time
from collections.abc import Mapping

from corellm.core.drafting import Drafting
from corellm.core.engine import Engine
from corellm.frontend.results import Result
from corellm.metrics import Counter, Gauge, Histogram, Metric, Vector
from corellm.outputs import CompletionOutput

_TOTALS = (
    "prompt_tokens",
    "generation_tokens",
    "prefix_cache_queries",
    "prefix_cache_hits",
    "num_preemptions",
)
_SECONDS = [m * 10.0**e for e in range(-3, 3) for m in (1, 2.5, 5)]


def _latency(name: str) -> Histogram:
    buckets = dict.fromkeys([*(f"{bound:g}" for bound in _SECONDS), "+Inf"], 0)
    return Histogram(f"corellm:{name}_seconds", 0, 0.0, buckets)


def _speculation(drafting: Drafting) -> list[Metric]:
    return [
        Counter("corellm:spec_decode_num_drafts", drafting.verifications),
        Counter("corellm:spec_decode_num_draft_tokens", drafting.drafted),
        Counter("corellm:spec_decode_num_accepted_tokens", sum(drafting.accepted)),
        Vector("corellm:spec_decode_num_accepted_tokens_per_pos", list(drafting.accepted)),
    ]


class Stats:
    def __init__(self, startup: Mapping[str, float]) -> None:
        self._startup = startup
        self._ended = collections.Counter(dict.fromkeys(["stop", "length", "abort", "error"], 0))
        self._first_token = _latency("time_to_first_token")
        self._whole = _latency("e2e_request_latency")

    def record(self, result: Result, completion: CompletionOutput) -> None:
        self._ended[completion.finish_reason or ""] += 1
        if not result.unfinished and result.first_token_at is not None:
            self._first_token.observe(result.first_token_at - result.arrived)
            self._whole.observe(time.monotonic() - result.arrived)

    def collect(self, engine: Engine) -> list[Metric]:
        scheduler, cache = engine.scheduler, engine.scheduler.cache
        return [
            Gauge("corellm:num_requests_running", len(scheduler.running)),
            Gauge("corellm:num_requests_waiting", len(scheduler.waiting)),
            Gauge("corellm:kv_cache_usage_perc", 1 - cache.num_free / cache.num_blocks),
            Gauge("corellm:kv_cache_blocks", cache.num_blocks),
            *(Counter(f"corellm:{name}", scheduler.totals[name]) for name in _TOTALS),
            *(
                Counter("corellm:request_success", count, labels={"finished_reason": reason})
                for reason, count in self._ended.items()
            ),
            *(_speculation(engine.drafting) if engine.drafting else ()),
            *copy.deepcopy([self._first_token, self._whole]),
            *(
                Gauge("corellm:startup_seconds", seconds, labels={"phase": phase})
                for phase, seconds in self._startup.items()
            ),
        ]
