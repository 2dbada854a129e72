"""An engine in a child process, so that text and HTTP never compete for its interpreter lock."""

import itertools
import logging
import os
import pickle
import subprocess
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from queue import SimpleQueue
from socket import SHUT_WR
from typing import Any, NamedTuple

import torch

from corellm import _logs
from corellm._interpreter import rare_collections, tune_for_serving
from corellm._spare_core import SpareCore
from corellm.config import EngineArgs
from corellm.core.messages import NewRequest, Update
from corellm.core.ranks.pickling import Pickler, RequestPickler
from corellm.core.ranks.processes import hang_up, how_it_ended, portable, spawn
from corellm.errors import EngineDeadError, PluginError
from corellm.frontend.engines.base import Checkers, Engine, Poller, T
from corellm.frontend.engines.calls import Call, CheckOutput
from corellm.frontend.engines.in_process import InProcessEngine
from corellm.frontend.engines.threaded import ThreadedEngine
from corellm.frontend.setup import ModelSetup

logger = logging.getLogger("corellm")


class _Reply(NamedTuple):
    """The child's answer to the message with this number."""

    number: int
    value: Any
    error: Exception | None = None


class _Admitted(NamedTuple):
    """The child sends this before the step that starts these requests."""

    ids: list[int]


class ChildEngine(Engine):
    """The parent sends (number, method of ThreadedEngine, pickled arguments).

    The child sends replies, admissions, each step's updates as a list, and lastly why it stopped.
    `poll` reads one of those, so futures complete only while someone polls.
    """

    def __init__(
        self,
        args: EngineArgs,
        on_admit: Callable[[list[int]], None] | None = None,
        threads: int | None = None,
    ) -> None:
        """Start the child, which loads while the caller does. Then call `wait_until_ready`."""
        self._on_admit, self._pickler = on_admit, Pickler()
        self._request_pickler = RequestPickler()
        greeting = self._pickler.dumps((args, logger.getEffectiveLevel(), bool(on_admit), threads))
        self._process, self._connection = spawn(f"{__name__}:serve")
        self._pending: dict[int, Future[Any]] = {}
        self._numbers, self._lock = itertools.count(), threading.Lock()
        self._death: EngineDeadError | None = None
        self._is_ready = self._is_closing = False
        # A thread writes to the child, so that no caller waits for one that is not reading.
        self._outbox: SimpleQueue[bytes | None] = SimpleQueue()
        self._outbox.put(greeting)
        sending = self._outbox, self._connection
        threading.Thread(target=_send_all, args=sending, name="corellm-send", daemon=True).start()

    def wait_until_ready(self) -> None:
        try:
            reply = self._connection.recv()
        except (EOFError, OSError):
            raise self._why_it_ended() from None
        if isinstance(reply, Exception):
            raise reply
        self.limits, self._is_ready = reply, True

    def submit(
        self, requests: Sequence[NewRequest], at_once: int | None = None
    ) -> Future[Checkers]:
        return self._ask(self._request_pickler, ThreadedEngine.submit, requests, at_once)

    def call(self, call: Call[T]) -> Future[T]:
        pickler = self._request_pickler if isinstance(call, CheckOutput) else self._pickler
        return self._ask(pickler, ThreadedEngine.call, call)

    def abort(self, ids: Iterable[int]) -> None:
        self._outbox.put(pickle.dumps((None, ThreadedEngine.abort, pickle.dumps([list(ids)]))))

    def _ask(self, pickler: Pickler, method: Callable[..., Any], *arguments: Any) -> Future[Any]:
        number, future = next(self._numbers), Future[Any]()
        future.set_running_or_notify_cancel()
        with self._lock:  # The pickles must arrive in the order in which they are made.
            if self._death is not None:
                future.set_exception(EngineDeadError(str(self._death)))
                return future
            try:
                data = pickler.dumps(arguments)  # apart, so that the child outlives a bad one
            except Exception as error:
                future.set_exception(_unpicklable(error))
                return future
            self._pending[number] = future
            self._outbox.put(pickle.dumps((number, method, data)))
        return future

    def poll(self) -> list[Update]:
        try:
            message = self._death or self._connection.recv()
        except (EOFError, OSError):
            message = self._why_it_ended()
        except Exception as error:  # such as a plugin's result that does not unpickle
            logger.exception("The engine's message could not be read.")
            message = EngineDeadError(f"The engine has stopped. {type(error).__name__}: {error}")
        if isinstance(message, list):
            return [Update(*fields) for fields in message]
        if isinstance(message, _Admitted) and self._on_admit:
            self._on_admit(message.ids)
        elif isinstance(message, _Reply) and message.error:
            self._pending.pop(message.number).set_exception(message.error)
        elif isinstance(message, _Reply):
            self._pending.pop(message.number).set_result(message.value)
        else:
            with self._lock:
                self._death, pending, self._pending = message, self._pending, {}
            self._outbox.put(None)
            for future in pending.values():
                future.set_exception(EngineDeadError(str(message)))
            raise message
        return []

    def close(self) -> None:
        self._is_closing = True
        self._outbox.put(None)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(10 if self._is_ready else 0)
        self._process.kill()
        self._process.wait()

    def _why_it_ended(self) -> EngineDeadError:
        ending = how_it_ended(self._process.wait())
        reason = "was shut down" if self._is_closing else f"has stopped. Its process {ending}"
        return EngineDeadError(f"The engine {reason}.")


def _unpicklable(error: Exception) -> ValueError:
    if isinstance(error.__cause__ or error, RecursionError):
        return ValueError("The request is nested too deeply.")
    return ValueError(f"The request cannot be pickled for the engine: {error}.")


def _send_all(outbox: SimpleQueue[bytes | None], connection: Connection) -> None:
    with suppress(OSError):  # The child has died, which `poll` is about to find.
        for data in iter(outbox.get, None):
            connection.send_bytes(data)
    hang_up(connection, SHUT_WR)


def serve(connection: Connection) -> None:
    """The child's program. It ends when the parent hangs up."""
    lock, pickler = threading.Lock(), Pickler()

    def send(message: Any) -> None:
        data = pickler.dumps(message)
        with lock, suppress(OSError):
            connection.send_bytes(data)

    def reply(number: int, done: Future[Any]) -> None:
        try:
            send(_Reply(number, done.result()))
        except Exception as error:
            send(_Reply(number, None, portable(error, PluginError)))

    try:
        args, level, tells_admissions, threads = connection.recv()
        if threads:
            torch.set_num_threads(threads)
        _logs.configure(level)
        with rare_collections():
            inner = InProcessEngine(ModelSetup(args, for_front_end=False))
    except Exception as error:
        send(portable(error, EngineDeadError))
        return
    inner.core.on_admit = (lambda ids: send(_Admitted(ids))) if tells_admissions else None
    tune_for_serving()
    send(inner.limits)
    engine = ThreadedEngine(inner)
    settings = inner.core.rank.settings
    is_alone = settings.num_ranks == 1  # Several ranks divide the cores among them.
    spare_core = SpareCore() if is_alone and SpareCore.can_help(settings.device) else None

    def pass_on(updates: list[Update]) -> None:
        if spare_core is not None:  # before the parent wakes up, which would look like load
            spare_core.adapt()
        send([update.fields() for update in updates])

    poller = Poller(engine, pass_on, lambda death: send(EngineDeadError(str(death))))
    with suppress(EOFError, OSError):
        while True:
            number, method, data = connection.recv()
            try:
                arguments = pickle.loads(data)
            except Exception as error:
                problem = f"The engine's process cannot unpickle a request: {error!r}"
                send(_Reply(number, None, ValueError(problem)))
                continue
            if future := method(engine, *arguments):
                future.add_done_callback(partial(reply, number))
    poller.stop()
    os._exit(0)
