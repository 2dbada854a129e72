"""Tensor parallelism: rank 0's handle on the other ranks, which are child processes.

A worker is a fresh interpreter that never imports the user's script. It gets its model class and
plugins by pickle, then each step's work through a socket, and tokens through the group.
"""

import contextlib
import os
import shutil
import subprocess
import tempfile
import threading
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch

from corellm._checkpoint import Hub
from corellm.core import pickling
from corellm.core.processes import how_it_ended, spawn
from corellm.core.settings import Settings
from corellm.errors import EngineDeadError, PluginError
from corellm.layers.parallel import Group, connect


@dataclass(frozen=True)
class Assignment:
    """All that a rank needs to build its part of the model."""

    settings: Settings
    model_class: type
    files: list[Path]
    plugins: dict[str, Any]
    """Those that have a model extension."""
    plugin_options: dict[str, Any]
    hub: Hub


class Workers:
    """With one rank there are none, and every method here does nothing."""

    def __init__(self) -> None:
        self._processes: list[subprocess.Popen[bytes]] = []
        self._connections: list[Connection] = []
        self._backend: Any = None
        self._folder: str | None = None
        self._closing = threading.Event()
        self._watcher: threading.Thread | None = None

    def start(self, assignment: Assignment) -> Group:
        settings = assignment.settings
        size, device = settings.tensor_parallel_size, settings.device
        if size == 1:
            return Group()
        self._folder = tempfile.mkdtemp(prefix="corellm-")
        rendezvous = os.path.join(self._folder, "rendezvous")
        messages = []
        for rank in range(1, size):
            own = torch.device("cuda", device.index + rank) if device.type == "cuda" else device
            part = replace(assignment, settings=replace(settings, rank=rank, device=own))
            try:
                messages.append(pickling.dumps((part, rendezvous, threads_per_rank(size))))
            except Exception as error:
                raise PluginError(
                    "With tensor parallelism, the model class and the plugins that extend it "
                    f"({', '.join(assignment.plugins) or 'none'}) must be picklable: {error}"
                ) from error
            process, connection = spawn("corellm.core.worker:main")
            self._processes.append(process)
            self._connections.append(connection)
        for connection, message in zip(self._connections, messages, strict=True):
            connection.send_bytes(message)
        self.gather()  # a rank that cannot start must not leave the others waiting for it
        self._backend = connect(rendezvous, 0, size, device)
        if device.type == "cuda":
            self._watcher = threading.Thread(target=self._watch, name="corellm-watch", daemon=True)
            self._watcher.start()
        return Group(0, size, self._backend)

    def _watch(self) -> None:
        """gloo fails when a peer dies. NCCL waits, until it is told not to."""
        while not self._closing.wait(0.5):
            if any(process.poll() is not None for process in self._processes):
                self._backend.abort()
                return

    def send(self, message: Any) -> None:
        if self._connections:
            data = pickling.dumps(message)
            for connection in self._connections:
                connection.send_bytes(data)

    def gather(self) -> list[Any]:
        """Return one reply from each worker, or raise the error that one sent instead."""
        replies, pending = [], list(self._connections)
        while pending:
            for connection in wait(pending):
                assert isinstance(connection, Connection)
                pending.remove(connection)
                try:
                    reply = connection.recv()
                except (EOFError, OSError) as error:
                    raise EngineDeadError(self.failure(2) or "A worker hung up.") from error
                if isinstance(reply, BaseException):
                    raise reply
                replies.append(reply)
        return replies

    def failure(self, patience: float = 0) -> str | None:
        """Why workers have died, if any has, or does within `patience` seconds."""
        if patience and self._connections:
            for connection in wait(self._connections, patience):
                process = self._processes[self._connections.index(connection)]  # type: ignore[arg-type]
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(patience)
        reasons = []
        for index, process in enumerate(self._processes):
            if (status := process.poll()) is not None:
                reason = how_it_ended(status)
                with contextlib.suppress(EOFError, OSError):
                    reason = f"failed: {self._connections[index].recv()}"
                reasons.append(f"Tensor-parallel worker {index + 1} {reason}.")
        return " ".join(reasons) or None

    def close(self) -> None:
        self._closing.set()
        if self._watcher is not None:
            self._watcher.join()
            self._backend.abort()
        for process in self._processes:  # they hold nothing that needs saving
            process.kill()
            process.wait()
        for connection in self._connections:
            connection.close()
        self._processes, self._connections = [], []
        self._backend = self._watcher = None
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)


def threads_per_rank(size: int) -> int:
    return max(1, torch.get_num_threads() // size)
