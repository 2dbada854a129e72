"""Replicas, in the shape of an EngineHost, for `LLM`."""

import queue
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from corellm.config import EngineArgs
from corellm.core.request import NewRequest, Update
from corellm.errors import EngineDeadError
from corellm.frontend.replicas import Replicas
from corellm.metrics import Metric
from corellm.outputs import CompletionOutput
from corellm.sampling_params import SamplingParams

T = TypeVar("T")


class ReplicaHost:
    def __init__(self, args: EngineArgs) -> None:
        self._updates: queue.SimpleQueue[list[Update]] = queue.SimpleQueue()
        self._death: EngineDeadError | None = None
        self._checkers: dict[int, list[str]] = {}
        self._replicas = Replicas(args, self._updates.put, self._on_death)
        try:
            self._replicas.wait_until_ready()
        except BaseException:
            self.close()
            raise
        self.facts = self._replicas.facts

    def _on_death(self, death: EngineDeadError) -> None:
        self._death = death

    def check_workers(self) -> None:
        if self._death is not None:
            raise EngineDeadError(str(self._death))

    def prepare(self, requests: Sequence[NewRequest]) -> Sequence[NewRequest]:
        """The replicas' plugins see the requests only in `add`, which is one message each."""
        return requests

    def discard(self, requests: Iterable[NewRequest]) -> None:
        """Nothing was held for them."""

    def add(self, requests: Iterable[NewRequest]) -> None:
        self._checkers = self._call("submit", list(requests), None)

    def checkers(self, request: NewRequest) -> list[str]:
        return self._checkers.pop(request.id)

    def check(
        self, checkers: Sequence[str], params: SamplingParams, completion: CompletionOutput
    ) -> CompletionOutput:
        return self._call("check", checkers, params, completion) if checkers else completion

    def step(self) -> list[Update]:
        """Wait a moment for updates. Some may be for requests that were aborted since."""
        with suppress(queue.Empty):
            return self._updates.get(timeout=0.1)
        self.check_workers()
        return []

    def abort(self, ids: Iterable[int]) -> None:
        self._replicas.abort(ids)

    def once(self, subject: object, work: Callable[[], T]) -> T:
        return work()

    def metrics(self) -> list[Metric]:
        return self._call("metrics")

    def reset_prefix_cache(self) -> None:
        self._call("reset_prefix_cache")

    def call_plugin(self, name: str, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        return self._call("call_plugin", name, arguments, keywords)

    def _call(self, name: str, *arguments: Any) -> Any:
        return self._replicas.call(name, *arguments).result()

    def close(self) -> None:
        self._replicas.stop()
