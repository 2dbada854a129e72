"""The object that the engine calls. It loads the rest when the first constraint arrives."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from corellm.metrics import Metric
from corellm.outputs import CompletionOutput
from corellm.plugins import (
    LogitsProcessor,
    PluginContext,
    Prepared,
    RequestHandler,
    RequestView,
    Rows,
)
from corellm.sampling_params import SamplingParams
from corellm_guided import _options
from corellm_guided._requests import Readings, given_in

if TYPE_CHECKING:
    from torch import Tensor

    from corellm_guided._guide import Guide
    from corellm_guided._runtime import Runtime


class GuidedPlugin(RequestHandler, LogitsProcessor):
    def __init__(self, context: PluginContext) -> None:
        self._context = context
        self._defaults = _options.resolve(context.options)
        self._readings = Readings(self._defaults)
        self._runtime: Runtime | None = None
        self._lock, self._stopped = threading.Lock(), threading.Event()

        def collect() -> Iterable[Metric]:
            return () if self._runtime is None else self._runtime.metrics()

        context.report(collect)
        # No hook tells of a shutdown, but the engine lets go of this function as it closes. It then
        # waits for the constraints that are being compiled or checked, so those must stop.
        weakref.finalize(collect, self._stopped.set)

    @property
    def runtime(self) -> Runtime:
        if self._runtime is not None:
            return self._runtime
        with self._lock:
            if self._runtime is None:
                from corellm_guided._runtime import Runtime

                self._runtime = Runtime(self._context, self._defaults, self._stopped.is_set)
            return self._runtime

    def prepare(self, request: RequestView) -> Prepared | None:
        if not self.wants(request):
            return None
        reading = self._readings.of(request.params)
        return Prepared(self.runtime.start(request, reading))

    def wants(self, request: RequestView) -> bool:
        return given_in(request.params) is not None

    def apply(self, logits: Tensor, rows: Sequence[Rows]) -> None:
        runtime = self.runtime
        runtime.masker.apply(logits, rows, runtime.workers.collect(rows))

    def ready(self, request: RequestView, state: Guide) -> bool:
        return not state.pace.trial or self.runtime.workers.ready(request, state)

    def foresee(self, request: RequestView, state: Guide) -> Sequence[int] | None:
        return self.runtime.foresight.foresee(state, request.token_ids)

    def on_close(self, request: RequestView, state: Guide) -> None:
        self.runtime.close(request, state)

    def on_finish(self, params: SamplingParams, completion: CompletionOutput) -> None:
        if given_in(params) is not None:
            self.runtime.finish(params, self._readings.of(params), completion)
