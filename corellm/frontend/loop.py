"""Runs an engine on a thread of its own, and streams its updates to event loops."""

import asyncio
import logging
import queue
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from corellm.core.request import Request, Update
from corellm.errors import EngineDeadError
from corellm.frontend.host import EngineHost
from corellm.frontend.results import Result

logger = logging.getLogger("corellm")


class Stream:
    """One request's mailbox, which belongs to the event loop that made it."""

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.changed = asyncio.Event()
        self.result: Result | None = None
        self.error: EngineDeadError | None = None
        self.aborted = False

    def post(self, action: Callable[[], object]) -> bool:
        """Have the stream's loop run `action`. False if that loop has closed."""
        try:
            self.loop.call_soon_threadsafe(action)
        except RuntimeError:
            return False
        return True

    def fail(self, error: EngineDeadError) -> None:
        self.error = error
        self.changed.set()


class EngineLoop:
    """Only its own thread touches the scheduler. Others send it actions to run between steps."""

    def __init__(self, host: EngineHost) -> None:
        self._host = host
        self._inbox: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._streams: dict[int, Stream] = {}  # by sequence id
        self._lock = threading.Lock()  # orders submissions and the end
        self.death: EngineDeadError | None = None
        self._thread = threading.Thread(target=self._run, name="corellm-engine", daemon=True)
        self._thread.start()

    def submit(self, stream: Stream, requests: Sequence[Request]) -> None:
        with self._lock:
            self.check()
            self._streams.update(dict.fromkeys([request.id for request in requests], stream))
            self._inbox.put(partial(self._host.add, requests))

    def abort(self, ids: Sequence[int]) -> None:
        if ids:
            self._inbox.put(partial(self._abort, ids))

    def soon(self, action: Callable[[], object]) -> None:
        """Run `action` between steps, before any request that is submitted later."""
        self.check()
        self._inbox.put(action)

    def check(self) -> None:
        if self.death is not None:
            raise EngineDeadError(str(self.death)) from self.death.__cause__

    def stop(self) -> None:
        self._inbox.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self) -> None:
        death = EngineDeadError("The engine was shut down.")
        try:
            while self._take_actions():
                if self._host.engine.busy:
                    self._send(self._host.step())
        except EngineDeadError as error:
            death = error
        except BaseException as error:
            logger.exception("The engine has stopped.")
            death = EngineDeadError(f"The engine has stopped. {type(error).__name__}: {error}")
        with self._lock:
            self.death = death
        for stream in set(self._streams.values()):
            stream.post(partial(stream.fail, death))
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

    def _abort(self, ids: Sequence[int]) -> None:
        self._host.abort(ids)
        for sequence in ids:
            self._streams.pop(sequence, None)

    def _send(self, updates: list[Update]) -> None:
        by_loop: dict[asyncio.AbstractEventLoop, list[tuple[Stream, Update]]] = defaultdict(list)
        for update in updates:
            stream = (
                self._streams.pop(update.id) if update.finish_reason else self._streams[update.id]
            )
            by_loop[stream.loop].append((stream, update))
        for batch in by_loop.values():  # one wake-up for each loop and step
            if not batch[0][0].post(partial(self._deliver, batch)):
                self._abort([update.id for _, update in batch])

    def _deliver(self, batch: list[tuple[Stream, Update]]) -> None:
        """On the streams' loop. Stop strings are found here even if nobody is reading."""
        stopped = []
        for stream, update in batch:
            assert stream.result is not None
            if stream.result.add(update) and update.finish_reason is None:
                stopped.append(update.id)
            stream.changed.set()
        self.abort(stopped)
