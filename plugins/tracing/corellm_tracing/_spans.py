"""Writes each request as a span, under the names that vLLM's spans have."""

import os
import time
from typing import Any
from urllib.parse import urlsplit

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from corellm.plugins import EndedRequest, RequestObserver


def _exporter(endpoint: str) -> Any:
    name = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"
    protocol = os.environ.get(name) or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL") or "grpc"
    address = urlsplit(endpoint if "://" in endpoint else f"//{endpoint}")
    if not address.hostname:
        raise ValueError(f"otlp_traces_endpoint={endpoint!r} names no host.")
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc

        return grpc.OTLPSpanExporter(endpoint)
    if protocol != "http/protobuf":
        raise ValueError(f"{name} must be 'grpc' or 'http/protobuf', got {protocol!r}.")
    if address.scheme not in ("http", "https"):
        raise ValueError(f"For {protocol}, otlp_traces_endpoint must be a whole http or https URL.")
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as http

    return http.OTLPSpanExporter(endpoint)


class Spans(RequestObserver):
    """It has a provider of its own, so that the program's global one stays as it is."""

    def __init__(self, model: str, endpoint: str) -> None:
        processor, service = BatchSpanProcessor(_exporter(endpoint)), Resource.create()
        if str(service.attributes["service.name"]).startswith("unknown_service"):
            service = Resource.create({"service.name": "corellm"})
        self._model, self._provider = model, TracerProvider(resource=service)
        self._provider.add_span_processor(processor)
        self._tracer = self._provider.get_tracer("corellm")

    def on_end(self, request: EndedRequest) -> None:
        parent = TraceContextTextMapPropagator().extract(request.trace_headers)
        began, attributes = int(request.metrics.arrival_time * 1e9), self._attributes(request)
        span = self._tracer.start_span(
            "llm_request", parent, SpanKind.SERVER, attributes, start_time=began
        )
        if "error" in request.finish_reasons:  # The error's text may quote the prompt.
            span.set_status(StatusCode.ERROR)
        span.end()

    def _attributes(self, request: EndedRequest) -> dict[str, Any]:
        times, params = request.metrics, request.params
        found = {
            "response.model": self._model,
            "response.finish_reasons": request.finish_reasons,
            "request.id": request.request_id,
            "request.n": params.n,
            "request.max_tokens": params.max_tokens,
            "request.temperature": params.temperature,
            "request.top_p": params.top_p,
            "usage.prompt_tokens": request.num_prompt_tokens,
            "usage.completion_tokens": times.num_generation_tokens,
            "latency.e2e": time.monotonic() - times.queued_ts,
        }
        if phases := times.durations():
            found["latency.time_to_first_token"] = times.first_token_latency
            found["latency.time_in_queue"] = phases.pop("queue")
            found |= {f"latency.time_in_model_{name}": took for name, took in phases.items()}
        return {f"gen_ai.{name}": value for name, value in found.items()}

    def close(self) -> None:
        self._provider.shutdown()
