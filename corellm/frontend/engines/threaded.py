"""An engine that any thread may use. The thread that polls it is the one that runs the steps."""

import queue
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

from corellm.core.messages import NewRequest, Update
from corellm.errors import EngineDeadError
from corellm.frontend.engines.base import Checkers, Engine, T, run_into
from corellm.frontend.engines.calls import Call
from corellm.frontend.engines.in_process import InProcessEngine
from corellm.frontend.job_line import JobLine
from corellm.kernels.cpu import dismiss_helper_threads


class ThreadedEngine(Engine):
    """Other threads leave actions in an inbox, which the polling thread empties between steps."""

    def __init__(self, engine: InProcessEngine) -> None:
        self._engine, self.limits = engine, engine.limits
        self._inbox: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._helpers = JobLine(4096, "corellm-call")  # so many that slow calls hold up no others
        self._lock, self._has_stopped = threading.Lock(), False
        self._preparing: dict[int, NewRequest] = {}
        dismiss_helper_threads()

    def submit(
        self, requests: Sequence[NewRequest], at_once: int | None = None
    ) -> Future[Checkers]:
        def prepare() -> Checkers:
            prepared, checkers = self._engine.prepare(requests)
            self._inbox.put(partial(self._engine.add, prepared, at_once))
            return checkers

        self._preparing |= {request.id: request for request in requests}
        future = self._beside_steps(prepare)
        future.add_done_callback(lambda _: [self._preparing.pop(r.id, None) for r in requests])
        return future

    def abort(self, ids: Iterable[int]) -> None:
        for request in filter(None, map(self._preparing.get, ids := list(ids))):
            request.is_abandoned = True
        self._inbox.put(partial(self._engine.abort, ids))

    def call(self, call: Call[T]) -> Future[T]:
        if not call.between_steps:
            return self._beside_steps(partial(self._engine.run, call))
        future = Future[T]()
        with self._lock:
            if self._has_stopped:
                return self._engine.call(call)  # It fails, and says why the engine stopped.
            self._inbox.put(partial(run_into, future, self._engine.run, call))
        return future

    def _beside_steps(self, work: Callable[[], T]) -> Future[T]:
        def run() -> T:
            try:
                return work()
            except Exception:
                self._engine.check_open()  # If the engine stopped meanwhile, that is the cause.
                raise
            finally:
                dismiss_helper_threads()

        with self._lock:
            return run_into(Future(), work) if self._has_stopped else self._helpers.submit(run)

    def poll(self) -> list[Update]:
        try:
            is_idle = not self._engine.core.busy
            with suppress(queue.Empty):
                while True:
                    self._inbox.get(block=is_idle, timeout=1)()
                    is_idle = False
            if is_idle:
                self._engine.check_ranks()
            return self._engine.poll() if self._engine.core.busy else []
        except BaseException:
            self._stop()
            raise

    def close(self) -> None:
        """The next `poll` does the closing, since a step may be running now."""
        self._inbox.put(_shut_down)

    def _stop(self) -> None:
        self._engine.close()
        with self._lock:
            self._has_stopped = True
        self._helpers.shutdown()
        while not self._inbox.empty():  # The calls that are left must fail, or they wait for ever.
            with suppress(EngineDeadError):
                self._inbox.get()()


def _shut_down() -> None:
    raise EngineDeadError("The engine was shut down.")
