"""Engines as actors of Ensemble Launcher. docs/clusters.md is the manual."""

try:
    from ensemble_launcher.comm import pipe
    from ensemble_launcher.ensemble import PrivateActor, PublicActor
except ImportError as error:
    raise ImportError(
        f"corellm.batch.ensemble needs Ensemble Launcher ({error}). In a clone of corellm, run "
        "pip install '.[ensemble]', or else pip install 'corellm[ensemble] @ git+URL'."
    ) from error

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from corellm.batch._ensemble_actor import Folder
from corellm.batch._ensemble_offline import Offline
from corellm.batch._ensemble_online import Online

__all__ = [
    "Inference",
    "LoopbackTransport",
    "OnlineInference",
    "PrivateInference",
    "PrivateOnlineInference",
]


@pipe.transport_registry.register(
    "loopback",
    transport_state=pipe.AsyncZMQTransportState,
    server_connection=pipe.AsyncZMQRouterConnection,
    server_connection_state=pipe.AsyncZMQRouterConnectionState,
    client_connection=pipe.AsyncZMQDealerConnection,
    client_connection_state=pipe.AsyncZMQDealerConnectionState,
)
class LoopbackTransport(pipe.AsyncZMQTransport):
    """The launcher's "zmq" transport, on 127.0.0.1. An actor unpickles whatever reaches it."""

    def __init__(self, lightweight: bool = False) -> None:
        super().__init__(lightweight)
        self._hostname = "127.0.0.1"


class _Public(PublicActor):
    def __init__(self, name: str, transport: str, ckpt_dir: Folder, **options: Any) -> None:
        if transport not in pipe.transport_registry:
            known = ", ".join(pipe.transport_registry.available)
            raise ValueError(f"Unknown transport {transport!r}. Choose from {known}.")
        super().__init__(name, transport, ckpt_dir and str(Path(ckpt_dir).absolute()), **options)

    async def on_stop(self) -> None:
        with suppress(OSError):  # or the next actor of this name would get handles to this address
            Path(self.ckpt_dir, f"{self.name}.ckpt").unlink()


class Inference(Offline, _Public):
    """An engine with the actions `generate` and `chat`, found through a file in `ckpt_dir`."""

    def __init__(
        self,
        name: str,
        model: str,
        cache_dir: Folder = None,
        transport: str = "loopback",
        *,
        llm_kwargs: Mapping[str, Any] | None = None,
        async_engine: bool = False,
        ckpt_dir: Folder = None,
        **actor_options: Any,
    ) -> None:
        Offline.__init__(self, model, cache_dir, llm_kwargs, async_engine)
        _Public.__init__(self, name, transport, ckpt_dir, **self._with_workers(actor_options))


class PrivateInference(Offline, PrivateActor):
    """The same, for an ActorPool or another owner of `client_conn`'s far end."""

    def __init__(
        self,
        name: str,
        model: str,
        cache_dir: Folder = None,
        client_conn: Any = None,
        *,
        llm_kwargs: Mapping[str, Any] | None = None,
        async_engine: bool = False,
        **actor_options: Any,
    ) -> None:
        Offline.__init__(self, model, cache_dir, llm_kwargs, async_engine)
        options = self._with_workers(actor_options)
        PrivateActor.__init__(self, name, _connection(client_conn), **options)


class OnlineInference(Online, _Public):
    """An OpenAI server with the action `get_address`, found through a file in `ckpt_dir`."""

    def __init__(
        self,
        name: str,
        model: str,
        cache_dir: Folder = None,
        server_args: Mapping[str, Any] | None = None,
        transport: str = "loopback",
        *,
        separate_process: bool = True,
        ckpt_dir: Folder = None,
        **actor_options: Any,
    ) -> None:
        Online.__init__(self, model, cache_dir, server_args, separate_process)
        _Public.__init__(self, name, transport, ckpt_dir, **actor_options)


class PrivateOnlineInference(Online, PrivateActor):
    """The same, for an ActorPool or another owner of `client_conn`'s far end."""

    def __init__(
        self,
        name: str,
        model: str,
        cache_dir: Folder = None,
        client_conn: Any = None,
        server_args: Mapping[str, Any] | None = None,
        *,
        separate_process: bool = True,
        **actor_options: Any,
    ) -> None:
        Online.__init__(self, model, cache_dir, server_args, separate_process)
        PrivateActor.__init__(self, name, _connection(client_conn), **actor_options)


def _connection(client_conn: Any) -> Any:
    if not isinstance(client_conn, pipe.ClientConnection):
        raise ValueError(
            "client_conn must be the second end that a transport's create_child_pipe returns, "
            f"got {client_conn!r:.100}. An ActorPool passes it itself."
        )
    return client_conn
