"""Runs an engine on a thread of its own."""

import logging
import queue
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

from corellm.core.request import NewRequest, Request, Update
from corellm.errors import EngineDeadError
from corellm.frontend.host import EngineHost
from corellm.kernels.cpu import dismiss_helper_threads

logger = logging.getLogger("corellm")


class EngineLoop:
    """Only its own thread touches the scheduler. Others send it actions to run between steps.

    `on_updates` and `on_death` are called on that thread. remote.py offers the same from afar.
    """

    def __init__(
        self,
        host: EngineHost,
        on_updates: Callable[[list[Update]], None],
        on_death: Callable[[EngineDeadError], None],
    ) -> None:
        self._host, self._on_updates, self._on_death = host, on_updates, on_death
        self.facts = host.facts
        self._inbox: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._held: dict[int, Request] = {}  # prepared, and not yet given to the scheduler
        self._successors: dict[int, deque[int]] = {}  # the held ids that wait for this one to end
        self._calls = ThreadPoolExecutor(32, "corellm-call")  # one slow call holds up no other
        self._thread = threading.Thread(target=self._run, name="corellm-engine", daemon=True)
        dismiss_helper_threads()
        self._thread.start()

    def call(self, name: str, *arguments: Any) -> Future[Any]:
        """Run `submit`, `reset_prefix_cache` or a method of the host, off the step loop."""
        method = getattr(self if name in ("submit", "reset_prefix_cache") else self._host, name)

        def run() -> Any:
            try:
                return method(*arguments)
            finally:
                dismiss_helper_threads()

        return self._calls.submit(run)

    def submit(self, requests: Sequence[NewRequest], window: int | None) -> dict[int, list[str]]:
        """Queue all or none, `window` at a time. Return who checks each one's result."""
        prepared = self._host.prepare(requests)
        checkers = {request.id: self._host.checkers(request) for request in prepared}
        self._inbox.put(partial(self._add, prepared, window or len(prepared)))
        return checkers

    def reset_prefix_cache(self) -> None:
        self._inbox.put(self._host.reset_prefix_cache)

    def abort(self, ids: Sequence[int]) -> None:
        self._inbox.put(partial(self._abort, ids))

    def stop(self) -> None:
        self._inbox.put(None)
        if not threading.current_thread().name.startswith("corellm-"):
            self._thread.join()
            self._calls.shutdown()

    def _run(self) -> None:
        death = EngineDeadError("The engine was shut down.")
        try:
            while self._take_actions():
                if self._host.engine.busy and (updates := self._host.step()):
                    self._on_updates(updates)
                    if self._successors:
                        self._follow([update.id for update in updates if update.finish_reason])
        except EngineDeadError as error:
            death = error
        except BaseException as error:
            logger.exception("The engine has stopped.")
            death = EngineDeadError(f"The engine has stopped. {type(error).__name__}: {error}")
        try:
            self._on_death(death)
        finally:
            self._host.close()

    def _take_actions(self) -> bool:
        """Run what has been sent, and wait for something if idle. False once told to stop."""
        idle = not self._host.engine.busy
        with suppress(queue.Empty):
            while (action := self._inbox.get(block=idle, timeout=1)) is not None:
                action()
                idle = False
            return False
        if idle:
            self._host.check_workers()
        return True

    def _add(self, requests: list[Request], window: int) -> None:
        self._host.add(requests[:window])
        if later := {request.id: request for request in requests[window:]}:
            self._held |= later
            line = deque(later)
            self._successors |= {request.id: line for request in requests[:window]}

    def _abort(self, ids: Sequence[int]) -> None:
        self._host.discard([self._held.pop(i) for i in ids if i in self._held])
        self._host.abort(ids)
        self._follow(ids)

    def _follow(self, ended: Sequence[int]) -> None:
        """Let a held request take the place of each that has ended."""
        for sequence in ended:
            line = self._successors.pop(sequence, None)
            while line:
                if request := self._held.pop(line.popleft(), None):
                    self._host.add([request])
                    self._successors[request.id] = line
                    break
