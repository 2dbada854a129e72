"""Runs a library's compiler in a process of its own, under a cap on time and memory.

A small grammar can take a library minutes and gigabytes, or overflow its stack. Only a process can
be stopped then, and only a process can crash without taking the engine along.
"""

import atexit
import os
import pickle
import select
import socket
import subprocess
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from time import monotonic
from typing import Any, TypeVar

from corellm_guided._allowance import TICK_SECONDS, LimitError, current, excuse, waiting

MAX_BYTES = 2 * 2**30
MAX_JOBS = 8
_FAIR_SECONDS = 2.0  # When all places are taken, a job that has run this long gives up its own.
_START_SECONDS = 120.0  # for loading a library, which is not the constraint's time
_PROGRAM = Path(__file__).with_name("fork_server.py")
_ENVIRONMENT = {
    **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MALLOC_ARENA_MAX"), "1"),
    "CUDA_VISIBLE_DEVICES": "",
    "RUST_BACKTRACE": "0",
}
T = TypeVar("T")


class JobError(Exception):
    """The job raised an error with this message, or its process died."""


class Sandbox:
    def __init__(self, library: str, setup: Callable[[], Any], reuses: bool = False) -> None:
        """`setup` builds what all jobs need, such as a tokenizer. Its result is kept for them.

        Each library has its own fork server, so that one that is slow to load delays no other.
        With `reuses`, a process whose job went well waits for the next one, which saves the
        milliseconds of a fork. That suits jobs that are short and leave nothing behind.
        """
        self._server, self._setup = _servers.setdefault(library, _Server()), pickle.dumps(setup)
        self._idle: deque[_Process] = deque(maxlen=MAX_JOBS if reuses else 0)

    def run(self, function: Callable[..., T], *arguments: Any, is_trial: bool = False) -> T:
        """Return `function(setup(), *arguments)`. The job ends with the caller's allowance.

        The caller repeats the work of a trial that succeeds, so that time counts only once.
        """
        with waiting(), _places.take() as job, ExitStack() as cleanup:
            process = self._idle_process() or self._server.fork()
            cleanup.callback(process.kill)
            try:
                if not process.has_started:
                    _start(process.connection, self._setup)
                    process.has_started = True
                job.started = monotonic()
                process.connection.send((function, arguments))
                while not _is_readable(TICK_SECONDS, process.connection):
                    job.check()
                result, error, is_fit = process.connection.recv()
            except (EOFError, OSError):
                error = f"it needs more than {MAX_BYTES >> 20} MiB, or it crashed the library"
            if error is not None:
                raise JobError(error)
            if is_fit:
                cleanup.pop_all()
                self._idle.append(process)  # The one that this pushes out is dropped, and so ends.
        if is_trial:
            excuse(monotonic() - job.started)
        _check()
        return result

    def _idle_process(self) -> "_Process | None":
        try:
            process = self._idle.pop()
        except IndexError:
            return None
        return process if process.is_usable else None


class _Process:
    """The engine's side of a forked process, which is killed once nobody holds this object."""

    def __init__(self, ours: socket.socket, leash: socket.socket) -> None:
        self.connection, self.has_started = Connection(os.dup(ours.fileno())), False
        self._leash, self._owner = leash, os.getpid()
        self.kill = weakref.finalize(self, _hang_up, ours, leash, self._owner)

    @property
    def is_usable(self) -> bool:
        """It is not if it has died, or if the server has, since nothing could stop it then."""
        return self._owner == os.getpid() and not _is_readable(0, self.connection, self._leash)


def _is_readable(seconds: float, *sources: Connection | socket.socket) -> bool:
    """Wait for data or a hang-up. `Connection.poll` builds a selector, which is much slower."""
    poll = select.poll()
    for source in sources:
        poll.register(source, select.POLLIN)
    return bool(poll.poll(1000 * seconds))


def _hang_up(ours: socket.socket, leash: socket.socket, owner: int) -> None:
    with ours, leash, suppress(OSError):
        if owner == os.getpid():  # A fork of the engine's process leaves its parent's alone.
            # A sender may still hold the connection, which closes once nobody does.
            ours.shutdown(socket.SHUT_RDWR)


def _start(connection: Connection, setup: bytes) -> None:
    """Wait until the job's process exists. The server may have to load a library first."""

    def send() -> None:
        with suppress(OSError):  # The reply's absence will tell.
            connection.send_bytes(setup)

    began = last = monotonic()
    # A vocabulary is larger than a socket's buffer, and a server that is loading does not read.
    threading.Thread(target=send, name="corellm-guided-send", daemon=True).start()
    while True:
        is_ready = _is_readable(TICK_SECONDS, connection)
        before, last = last, monotonic()
        excuse(last - before)
        _check()
        if is_ready or last - began > _START_SECONDS:
            break
    try:
        problem = connection.recv() if is_ready else "it did not answer"
    except (EOFError, OSError):
        problem = "it has ended"
    if problem is not None:
        raise LimitError(f"The process that compiles constraints could not start: {problem}.")


def _check() -> None:
    if (allowance := current()) is not None:
        allowance.check()


@dataclass(eq=False)
class _Job:
    started: float = float("inf")
    is_evicted: bool = False

    def check(self) -> None:
        _check()
        if self.is_evicted:
            raise LimitError(
                f"More than {MAX_JOBS} constraints were compiling at once, and this one had taken "
                "the longest. Simplify it, or send it again later."
            )


class _Places:
    """Limits the jobs that run at once, and so their memory, without shutting out quick ones."""

    def __init__(self) -> None:
        self._jobs: list[_Job] = []
        self._changed = threading.Condition()

    @contextmanager
    def take(self) -> Iterator[_Job]:
        with self._changed:
            while len(self._jobs) >= MAX_JOBS:
                oldest = min(self._jobs, key=lambda job: job.started)
                oldest.is_evicted |= monotonic() - oldest.started > _FAIR_SECONDS
                last = monotonic()
                self._changed.wait(10 * TICK_SECONDS)
                if oldest.started > last:  # They all wait for the server to load.
                    excuse(monotonic() - last)
                _check()
            self._jobs.append(job := _Job())
        try:
            yield job
        finally:
            with self._changed:
                self._jobs.remove(job)
                self._changed.notify()


class _Server:
    """A fork server, which all engines of this process share. It ends when this process does."""

    def __init__(self) -> None:
        self._control: socket.socket | None = None
        self._lock = threading.Lock()

    def fork(self) -> _Process:
        (ours, theirs), (leash, their_leash) = socket.socketpair(), socket.socketpair()
        process = _Process(ours, leash)
        with theirs, their_leash, self._lock:
            self._hand_over([theirs.fileno(), their_leash.fileno()])
        return process

    def _hand_over(self, sockets: list[int]) -> None:
        if self._control is not None:
            try:
                socket.send_fds(self._control, [b"j"], sockets)
                return
            except OSError:  # The server was killed.
                self._control.close()
        self._control, theirs = socket.socketpair()
        atexit.register(self._control.close)
        with theirs:
            path = os.pathsep.join(map(os.path.abspath, sys.path))
            subprocess.run(
                [sys.executable, "-P", str(_PROGRAM), str(theirs.fileno()), str(MAX_BYTES)],
                env=os.environ | _ENVIRONMENT | {"PYTHONPATH": path},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the engine to handle.
                check=True,
            )
        socket.send_fds(self._control, [b"j"], sockets)


_places, _servers = _Places(), dict[str, _Server]()
