"""What the routes share: the engine, its model names, and a request's life in the server."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from fastapi import Request, Response
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from corellm.async_llm import AsyncLLM
from corellm.errors import EngineDeadError
from corellm.frontend.job_line import JobLine
from corellm.frontend.streams import Generation
from corellm.plugins.serving import ModelSource
from corellm.server.errors import ApiError, as_api_error
from corellm.server.options import ServerOptions

logger = logging.getLogger("corellm")

_TRACING = "traceparent", "tracestate"
_LONG = 2**17  # bytes
STORED_BYTES = "corellm.stored_bytes"  # In a scope, this counts as part of the body's size.

T = TypeVar("T")


class Service:
    def __init__(self, llm: AsyncLLM, options: ServerOptions) -> None:
        self.options, self.llm, self.frontend = options, llm, llm.frontend
        self.plugins = self.frontend.setup.plugins
        setup = self.frontend.setup
        names = options.served_model_name or setup.args.served_model_name or setup.checkpoint.name
        self.base_names = (names,) if isinstance(names, str) else tuple(names)
        self.model_sources: list[ModelSource] = []
        self.started = int(time.time())
        self.sequences = 0
        self._short_texts = JobLine(None, "corellm-short-texts")
        self._long_texts = ThreadPoolExecutor(1, "corellm-long-texts")
        self.writer = ThreadPoolExecutor(1, "corellm-large-replies")
        """Large replies take turns too, so that one thread at most competes with the loop."""

    def threads_for(self, scope: Scope) -> Executor:
        """Large bodies take turns to be tokenized: each needs much time and memory."""
        return self._long_texts if has_large_body(scope) else self._short_texts

    async def tokenize(self, request: Request, work: Callable[[], T]) -> T:
        """Run `work` on another thread, unless the client leaves before its turn."""
        done = asyncio.get_running_loop().run_in_executor(self.threads_for(request.scope), work)
        return await _while_connected(done, request.receive)

    def models(self) -> dict[str, Mapping[str, Any]]:
        """Each name that `model` may take, and the keywords of `generate` that it stands for."""
        models: dict[str, Mapping[str, Any]] = {name: {} for name in self.base_names}
        for source in self.model_sources:
            models |= {
                name: value for name, value in source.current().items() if name not in models
            }
        return models

    def keywords_for(self, model: str | None) -> Mapping[str, Any]:
        models = self.models()
        if model and model not in models:
            message = f"The model {model!r:.200} does not exist. Served: {', '.join(models)}."
            raise ApiError(404, message, "model")
        return models[model] if model else {}

    def _source_of(self, model: str | None) -> ModelSource | None:
        sources = () if not model or model in self.base_names else self.model_sources
        return next((source for source in sources if model in source.current()), None)

    async def checked_keywords(self, model: str | None) -> Mapping[str, Any]:
        """As `keywords_for`, once the plugin that offers the model has found that it can run."""
        if model and (source := self._source_of(model)) and source.check:
            try:
                await source.check(model)
            except ValueError as error:
                raise unavailable(model, error) from None
        return self.keywords_for(model)

    async def describe(self, model: str) -> Mapping[str, Any]:
        """What the plugin that offers a model says of it."""
        source = self._source_of(model)
        return await source.describe(model) if source and source.describe else {}


def has_large_body(scope: Scope) -> bool:
    """A body that does not state its length counts as large."""
    size = int(dict(scope["headers"]).get(b"content-length", _LONG))
    return size + scope.get(STORED_BYTES, 0) >= _LONG


def unavailable(model: str | None, cause: object) -> ApiError:
    """Log that a listed model cannot run, which is no fault of the client's."""
    logger.error("%s", message := f"The model {model!r} cannot be served now. {cause}")
    return ApiError(503, message, "model")


class Job(Response):
    """Runs a request as it is sent, so that one scope holds it from its start to any end."""

    def __init__(self, service: Service, model: str | None, sequences: int) -> None:
        super().__init__()
        self._service, self._model, self._sequences = service, model, sequences
        self._keywords = service.keywords_for(model)
        # One request gets half of the slots at most, so that others need not wait for its end.
        self._window = max(1, service.frontend.limits.max_num_seqs // 2)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service = self._service
        if service.sequences + self._sequences > service.options.max_queued_sequences:
            raise ApiError(429, "The queue is full. Try again shortly.", None, {"Retry-After": "1"})
        service.sequences += self._sequences
        generation = service.llm.new_generation()
        headers = Headers(scope=scope)
        generation.trace_headers = {name: headers[name] for name in _TRACING if name in headers}
        try:
            with suppress(ClientDisconnect):
                await _while_connected(self._attempt(generation, scope, receive, send), receive)
        finally:
            generation.close()
            service.sequences -= self._sequences

    async def _attempt(
        self, generation: Generation, scope: Scope, receive: Receive, send: Send
    ) -> None:
        self._keywords = await self._service.checked_keywords(self._model)
        try:
            await self._run(generation, scope, receive, send)
        except (ValueError, ApiError) as error:
            raise await self._blame(error) from None

    async def _blame(self, error: Exception) -> ApiError:
        """The error to answer with. It is the server's if the model changed under the request."""
        try:
            if await self._service.checked_keywords(self._model) != self._keywords:
                return unavailable(self._model, "It changed as the request waited. Send it again.")
        except (ApiError, EngineDeadError) as fault:
            return as_api_error(fault)
        return as_api_error(error)

    async def _run(
        self, generation: Generation, scope: Scope, receive: Receive, send: Send
    ) -> None:
        raise NotImplementedError


async def _while_connected(work: Awaitable[T], receive: Receive) -> T:
    """Await `work`. If the client leaves first, cancel it and raise ClientDisconnect."""
    task, gone = asyncio.ensure_future(work), asyncio.create_task(_disconnect(receive))
    try:
        await asyncio.wait([task, gone], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise ClientDisconnect
        return task.result()
    finally:
        task.cancel()
        gone.cancel()


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
