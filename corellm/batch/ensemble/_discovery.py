"""How a caller reaches an actor: through a file, or through a pipe that it owns."""

import logging
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from ensemble_launcher.comm import pipe
from ensemble_launcher.ensemble import PrivateActor, PublicActor

from corellm.batch.ensemble._actor import Folder, is_trouble
from corellm.batch.ensemble._channel import Key, lock, lock_pipe_end
from corellm.cluster.secret import HOW_TO_SET


class Public(PublicActor):
    _default_transport = "loopback"

    def __init__(self, name: str, transport: str | None, ckpt_dir: Folder, **options: Any) -> None:
        transport = self._default_transport if transport is None else transport
        registry = pipe.transport_registry
        known = [
            each
            for each in registry.available
            if registry[each]["server_connection"] is pipe.AsyncZMQRouterConnection
        ]
        if transport not in known:
            raise ValueError(f"Unknown transport {transport!r}. Choose from {', '.join(known)}.")
        super().__init__(name, transport, ckpt_dir and str(Path(ckpt_dir).absolute()), **options)
        self._file = Path(self.ckpt_dir, f"{name}.ckpt")
        # The key is good only for this name in a folder of this name, wherever that is mounted.
        self._key = Key("actor", name, Path(self.ckpt_dir).resolve().name)

    def _start_transport(self) -> None:
        """The connection's id goes into the file, where it shows which key the actor wants."""
        transport = self._transport_classes["transport"]()
        self._conn = transport.get_server_connection(self.name, self._key.mark, address=None)
        lock(self._conn, self._key)

    def create_handle(self, timeout: float = 300) -> Any:
        """Wait for the actor to start and return a handle, or None after `timeout` seconds."""
        deadline = time.monotonic() + timeout
        while not self._is_file_whole():
            if time.monotonic() >= deadline:
                return None
            time.sleep(0.1)
        if (handle := super().create_handle(timeout)) is not None:
            if self._key.mark not in self._file.read_text():
                raise ValueError(f"The actor of {self._file} has another secret. {HOW_TO_SET}")
            lock(handle._conn, self._key)
            logging.getLogger(handle.identity).addFilter(is_trouble)
        return handle

    def _is_file_whole(self) -> bool:
        """The launcher makes the file before it writes the JSON, and would read it in between."""
        with suppress(FileNotFoundError):
            return self._file.read_text().endswith("}")
        return False

    async def on_stop(self) -> None:
        with suppress(OSError):  # or the next actor of this name would get handles to this address
            self._file.unlink()


class Private(PrivateActor):
    def __init__(self, name: str, client_conn: Any, **options: Any) -> None:
        super().__init__(name, lock_pipe_end("client_conn", client_conn, first=False), **options)
        self._key: Key = client_conn.key

    @classmethod
    def create_handle(cls, server_conn: Any, *arguments: Any, **keywords: Any) -> Any:
        """Return a handle to the actors on the other ends of `server_conn`."""
        server_conn = lock_pipe_end("server_conn", server_conn, first=True)
        return super().create_handle(server_conn, *arguments, **keywords)
