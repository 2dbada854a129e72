"""An EngineLoop in a child process, so that text and HTTP never take its interpreter lock.

The parent sends (number, method, arguments). Those of a call are pickled apart, with the parent's
import path and folder, so that the child reads them as it would, and outlives any that it cannot.
The child sends ("reply", number, value or error),
("admitted", ids) before a step if asked to, ("updates", ...) after each, and ("death", error) last.
"""

import itertools
import logging
import os
import pickle
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import torch

from corellm.config import EngineArgs
from corellm.core import pickling
from corellm.core.processes import how_it_ended, portable, spawn
from corellm.core.request import Update
from corellm.errors import EngineDeadError, PluginError
from corellm.frontend.assets import Assets
from corellm.frontend.host import EngineHost
from corellm.frontend.intake import EngineFacts
from corellm.frontend.loop import EngineLoop

logger = logging.getLogger("corellm")


class RemoteLoop:
    facts: EngineFacts

    def __init__(
        self,
        args: EngineArgs,
        on_updates: Callable[[list[Update]], None],
        on_death: Callable[[EngineDeadError], None],
        on_admit: Callable[[list[int]], None] | None = None,
        threads: int | None = None,
    ) -> None:
        """Start the child, which loads while the caller does. Then call `wait_until_ready`."""
        self._on_updates, self._on_death, self._on_admit = on_updates, on_death, on_admit
        greeting = pickling.dumps((args, logger.getEffectiveLevel(), bool(on_admit), threads))
        self._process, self._connection = spawn(f"{__name__}:serve")
        self._pending: dict[int, Future[Any]] = {}
        self._numbers, self._lock = itertools.count(), threading.Lock()
        self._death: EngineDeadError | None = None
        self._stopping = False
        self._reader = threading.Thread(target=self._read, name="corellm-reader", daemon=True)
        self._connection.send_bytes(greeting)

    def wait_until_ready(self) -> None:
        try:
            reply = self._connection.recv()
        except (EOFError, OSError):
            raise self._lost() from None
        if isinstance(reply, Exception):
            raise reply
        self.facts = reply
        self._reader.start()

    def call(self, name: str, *arguments: Any) -> Future[Any]:
        number, future = next(self._numbers), Future[Any]()
        future.set_running_or_notify_cancel()
        data = pickle.dumps((number, name, (_surroundings(), pickling.dumps(arguments))))
        with self._lock:
            if self._death is not None:
                raise EngineDeadError(str(self._death))
            self._pending[number] = future
            with suppress(OSError):  # the reader is about to fail every pending call
                self._connection.send_bytes(data)
        return future

    def abort(self, ids: Sequence[int]) -> None:
        with self._lock, suppress(OSError):
            self._connection.send((None, "abort", [ids]))

    def stop(self) -> None:
        self._stopping = True
        if self._reader.is_alive() and self._reader is not threading.current_thread():
            with self._lock, suppress(OSError):
                self._connection.send((None, "stop", []))
            self._reader.join(10)
        self._process.kill()
        self._process.wait()

    def _lost(self) -> EngineDeadError:
        ending = how_it_ended(self._process.wait())
        reason = "was shut down" if self._stopping else f"has stopped. Its process {ending}"
        return EngineDeadError(f"The engine {reason}.")

    def _read(self) -> None:
        try:
            while (message := self._connection.recv())[0] != "death":
                if message[0] == "updates":
                    self._on_updates([Update(*fields) for fields in message[1]])
                elif message[0] == "admitted" and self._on_admit:
                    self._on_admit(message[1])
                elif isinstance(message[2], Exception):
                    self._pending.pop(message[1]).set_exception(message[2])
                else:
                    self._pending.pop(message[1]).set_result(message[2])
            death = message[1]
        except (EOFError, OSError):
            death = self._lost()
        except Exception as error:  # such as a plugin's result that does not unpickle
            logger.exception("The engine's message could not be read.")
            death = EngineDeadError(f"The engine has stopped. {type(error).__name__}: {error}")
        with self._lock:
            self._death = death
            self._connection.close()
        self._on_death(death)
        for future in self._pending.values():
            future.set_exception(EngineDeadError(str(death)))


def _surroundings() -> tuple[list[str], str | None]:
    with suppress(OSError):  # the folder may be gone
        return sys.path, os.getcwd()
    return sys.path, None


def _unpack(surroundings: tuple[list[str], str | None], data: bytes) -> Any:
    paths, folder = surroundings
    sys.path.extend(path for path in paths if path not in sys.path)
    if folder is not None:
        os.chdir(folder)
    return pickle.loads(data)


def serve(connection: Connection) -> None:
    """The child's program."""
    lock = threading.Lock()

    def send(*message: Any) -> None:
        data = pickling.dumps(message)
        with lock:
            connection.send_bytes(data)

    def send_updates(updates: list[Update]) -> None:
        send("updates", [update.fields() for update in updates])

    def reply(number: int, done: Future[Any]) -> None:
        try:
            send("reply", number, done.result())
        except Exception as error:
            send("reply", number, portable(error, PluginError))

    try:
        args, level, tells_admissions, threads = connection.recv()
        if threads:
            torch.set_num_threads(threads)
        logging.basicConfig(format="%(levelname)s: %(message)s")
        logger.setLevel(level)
        host = EngineHost(Assets(args))
    except Exception as error:
        connection.send(portable(error, EngineDeadError))
        return
    host.engine.on_admit = partial(send, "admitted") if tells_admissions else None
    connection.send(host.facts)
    loop = EngineLoop(host, send_updates, lambda death: send("death", EngineDeadError(str(death))))
    with suppress(EOFError, OSError):
        while (message := connection.recv())[1] != "stop":
            number, name, arguments = message
            if name == "abort":
                loop.abort(*arguments)
                continue
            try:
                arguments = _unpack(*arguments)
            except Exception as error:
                problem = f"The engine's process cannot unpickle a request: {error!r}"
                send("reply", number, ValueError(problem))
            else:
                loop.call(name, *arguments).add_done_callback(partial(reply, number))
    loop.stop()
    os._exit(0)
