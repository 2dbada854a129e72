"""The metrics that the front end keeps, under vLLM's names."""

import collections
import copy
import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace

from corellm.frontend.results import Result
from corellm.metrics import Counter, Metric, _latency_histogram, _token_histogram
from corellm.outputs import CompletionOutput
from corellm.plugins import EndedRequest, RequestObserver

logger = logging.getLogger("corellm")

_TIMES = """time_to_first_token e2e_request_latency request_queue_time request_prefill_time
    request_decode_time request_inference_time request_time_per_output_token""".split()  # noqa: SIM905
_SIZES = "request_prompt_tokens", "request_generation_tokens", "request_max_num_generation_tokens"


class _OfOneEngine:
    def __init__(self, longest: int) -> None:
        self.ended = collections.Counter(dict.fromkeys(["stop", "length", "abort", "error"], 0))
        self.histograms = {name: _latency_histogram(name) for name in _TIMES}
        self.histograms |= {name: _token_histogram(name, longest) for name in _SIZES}

    def observe(self, **values: float) -> None:
        for name, value in values.items():
            self.histograms[name].observe(value)


class RequestStats:
    """What only the front end sees: stop strings, and the time since a request arrived."""

    def __init__(
        self, replicas: int, longest: int, observers: Mapping[str, RequestObserver]
    ) -> None:
        self._engines = [_OfOneEngine(longest) for _ in range(replicas)]
        self._observers = observers

    def on_first_token(self, result: Result) -> None:
        latency = result.metrics.first_token_latency
        self._engines[result.replica].observe(time_to_first_token=latency)

    def on_end(self, result: Result, completion: CompletionOutput) -> None:
        """One of a request's choices has ended."""
        own = self._engines[result.replica]
        own.ended[completion.finish_reason or ""] += 1
        if result.unfinished or result.ended:
            return
        times, lengths = result.metrics, [len(each.token_ids) for each in result.completions]
        if phases := times.durations():
            own.observe(
                **{f"request_{phase}_time": seconds for phase, seconds in phases.items()},
                e2e_request_latency=times.last_token_ts - times.queued_ts,
                request_prompt_tokens=len(result.prompt.token_ids),
                request_max_num_generation_tokens=max(lengths),
            )
            for length in lengths:
                own.observe(request_generation_tokens=length)
            if max(lengths) > 1:
                own.observe(request_time_per_output_token=phases["decode"] / (max(lengths) - 1))
        if self._observers:
            self._tell_observers(result)

    def _tell_observers(self, result: Result) -> None:
        reasons = [each.finish_reason or "" for each in result.completions]
        about = result.request_id, result.params, len(result.prompt.token_ids), reasons
        ended = EndedRequest(*about, replace(result.metrics), result.trace_headers)
        for name, observer in self._observers.items():
            try:
                observer.on_end(ended)
            except Exception:
                logger.exception("Plugin %r failed to observe a request.", name)

    def close(self) -> None:
        for observer in self._observers.values():
            observer.close()

    def collect(self) -> Iterator[Metric]:
        for number, own in enumerate(self._engines):
            labels = {"engine": str(number)} if len(self._engines) > 1 else {}
            for reason, count in own.ended.items():
                with_reason = labels | {"finished_reason": reason}
                yield Counter("corellm:request_success", count, labels=with_reason)
            for histogram in own.histograms.values():
                yield replace(copy.deepcopy(histogram), labels=labels)
