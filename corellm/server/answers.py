"""The way from a request that generates to its answer, whole or streamed, in any format."""

from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from starlette.types import Receive, Scope, Send

from corellm.errors import EngineDeadError
from corellm.frontend.prompts import Prompt
from corellm.frontend.results import Result
from corellm.frontend.streams import Generation
from corellm.outputs import RequestOutput
from corellm.plugins.serving import Caller
from corellm.sampling_params import RequestOutputKind, SamplingParams
from corellm.server import encoding
from corellm.server.bodies import Generate
from corellm.server.errors import ApiError, failure
from corellm.server.logs import log_failure
from corellm.server.request_ids import request_id
from corellm.server.service import Job, Service, has_large_body

MAX_SEQUENCES = 1024  # prompts times choices, in one request
MAX_PROMPT_TOKENS = 2**22  # counted once for each choice
MAX_LOGPROBS = 2**21  # entries that one reply could come to hold
LARGE = 4096  # An output with more tokens and logprobs than this is written on another thread.


class Answer(Job):
    """A request that generates. A subclass reads its prompts and writes its outputs."""

    def __init__(
        self, service: Service, body: Generate, prompts: int, params: SamplingParams, id_prefix: str
    ) -> None:
        self._choices = params.best_of or params.n
        super().__init__(service, body.model, prompts * self._choices)
        self._body, self._params, self._id_prefix = body, params, id_prefix
        self._check_body(min(MAX_SEQUENCES, service.options.max_queued_sequences))
        if params.logprobs is not None or params.prompt_logprobs is not None:
            self._window = max(1, self._window // 2)  # Scores double what a row costs its step.
        kinds = RequestOutputKind
        params.output_kind = kinds.DELTA if body.stream else kinds.FINAL_ONLY
        self._model_name = body.model or service.base_names[0]
        self._prompt_tokens = self._output_tokens = self._cached_tokens = 0

    def _prompts(self, keywords: Mapping[str, Any]) -> Iterable[Prompt]:
        """Tokenize, for a model with these keywords. This runs on another thread."""
        raise NotImplementedError

    async def _whole(self, generation: Generation) -> Any:
        raise NotImplementedError

    def _events(self, generation: Generation) -> AsyncIterator[list[bytes]]:
        raise NotImplementedError

    def _last_events(self, error: ApiError | None) -> bytes:
        raise NotImplementedError

    def _check_body(self, most: int) -> None:
        body = self._body
        if self._sequences > most:
            message = f"Prompts times choices is {self._sequences}, over the limit of {most}."
            raise ApiError(400, message, "n")
        if body.stream_options is not None and not body.stream:
            raise ApiError(400, "stream_options needs stream=true.", "stream_options")
        if body.prompt_logprobs is not None and body.stream:
            raise ApiError(400, "prompt_logprobs cannot be streamed.", "prompt_logprobs")

    async def _run(
        self, generation: Generation, scope: Scope, receive: Receive, send: Send
    ) -> None:
        self._id = f"{self._id_prefix}-{self._body.request_id or request_id(scope)}"
        salt = Caller.of(scope).cache_salt(self._body.cache_salt)
        self._has_large_body, threads = has_large_body(scope), self._service.threads_for(scope)
        request = self._id, self._read_prompts(salt), self._params, self._keywords
        count = self._sequences // self._choices
        await generation.start(*request, self._window, threads, self._admit, count)
        self._prompt_tokens = sum(len(result.prompt.token_ids) for result in generation.results)
        if self._body.stream:
            await self._stream(generation, send)
        else:
            await encoding.send_json(send, [*encoding.pieces(await self._whole(generation))])

    def _read_prompts(self, salt: str) -> Iterator[Prompt]:
        size = 0
        for prompt in self._prompts(self._keywords):
            if (size := size + self._choices * len(prompt.token_ids)) > MAX_PROMPT_TOKENS:
                raise ApiError(400, f"Prompt tokens times choices is over {MAX_PROMPT_TOKENS}.")
            yield replace(prompt, cache_salt=salt)

    def _admit(self, results: Sequence[Result]) -> None:
        """Each choice has logprobs of its own, and repeats those of its prompt."""
        size = 0
        for result in results:
            params, prompt = result.params, len(result.prompt.token_ids)
            size += self._choices * logprob_entries(params.logprobs, params.max_tokens or 0)
            size += params.n * logprob_entries(params.prompt_logprobs, prompt)
        if size > MAX_LOGPROBS:
            message = f"This asks for up to {size} logprobs, over the limit of {MAX_LOGPROBS}."
            raise ApiError(400, f"{message} Lower max_tokens, n or the alternatives.", "logprobs")

    async def _outputs(self, generation: Generation) -> AsyncIterator[tuple[int, RequestOutput]]:
        async for index, output in generation:
            if output.error:
                raise failure(output.error)
            if self._body.max_tokens != 0:  # That asks only for the prompt's scores.
                self._output_tokens += sum(len(each.token_ids) for each in output.outputs)
            self._cached_tokens += output.num_cached_tokens if output.finished else 0
            yield index, output

    async def _stream(self, generation: Generation, send: Send) -> None:
        headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        fault = None
        try:
            # While a slow reader blocks this, its tokens gather into one later chunk.
            async for parts in self._events(generation):
                await encoding.send_body(send, parts)
        except Exception as error:
            if not isinstance(error, ApiError | EngineDeadError):
                log_failure(error)
            fault = await self._blame(error)
        await send({"type": "http.response.body", "body": self._last_events(fault)})


def logprob_entries(alternatives: int | None, tokens: int) -> int:
    return 0 if alternatives is None else (alternatives + 1) * tokens
