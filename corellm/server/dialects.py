"""Runs chats for plugins that speak another API, on the path of /v1/chat/completions."""

import json
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from typing import Any

from fastapi import Request

from corellm.frontend.prompts import Prompt
from corellm.frontend.streams import Generation, off_the_loop
from corellm.kit.http import read
from corellm.outputs import CompletionOutput
from corellm.plugins.dialects import Dialect, Event, ReplyEnd, ReplyPart
from corellm.plugins.parsing import reply_start
from corellm.plugins.serving import Caller
from corellm.server.answers import LARGE, Answer
from corellm.server.bodies import Chat
from corellm.server.chat import ChatRequest, chat_tokens
from corellm.server.encoding import Encoded
from corellm.server.errors import ApiError
from corellm.server.parsers import Parsers
from corellm.server.replies import Parts
from corellm.server.service import STORED_BYTES, Service

_BEHIND_A_THOUGHT = 16  # tokens for its closing tag, and for the start of an answer


class DialectChats:
    """What a plugin sees as `server.chats`."""

    def __init__(self, service: Service, parsers: Parsers, body_type: type[Chat]) -> None:
        self._service, self._parsers, self._body_type = service, parsers, body_type

    async def answer(self, request: Request, dialect: Dialect) -> Answer:
        body = await self._translate(request, dialect)
        if body.n != 1:
            raise ApiError(400, "This route gives one choice.", "n")
        body.include_reasoning = False  # So the thought is always parsed out of the answer.
        return _DialectAnswer(
            self._service, ChatRequest(self._service, self._parsers, body), dialect
        )

    async def count_tokens(self, request: Request, dialect: Dialect) -> int:
        service, body = self._service, await self._translate(request, dialect)
        keywords = await service.checked_keywords(body.model)
        salt = Caller.of(request.scope).cache_salt(body.cache_salt)
        return len(
            await service.tokenize(request, lambda: chat_tokens(service, body, keywords, salt))
        )

    async def _translate(self, request: Request, dialect: Dialect) -> Chat:
        request.scope[STORED_BYTES] = dialect.stored_bytes()
        return await self._service.tokenize(
            request, lambda: read(self._body_type, dict(dialect.chat()))
        )


class _DialectAnswer(Answer):
    def __init__(self, service: Service, chat: ChatRequest, dialect: Dialect) -> None:
        super().__init__(service, chat.body, 1, chat.params, "chatcmpl")
        self._chat, self._dialect, self._parts = chat, dialect, _Sequencer(dialect)
        self._thought = list[str]()

    def _prompts(self, keywords: Mapping[str, Any]) -> list[Prompt]:
        (prompt,) = self._chat.read_prompts(keywords)
        assert prompt.chat is not None
        template = prompt.chat.format.source(self._service.frontend.inputs.tokenizer("chat"))
        self._dialect.check(template, reply_start(prompt.turn))
        self._fit_to_context(len(prompt.token_ids))
        return [prompt]

    def _fit_to_context(self, length: int) -> None:
        context = self._service.frontend.limits.context
        if (room := context - length) < 1:
            # At these words, or at this code, agents shorten their history and try again.
            message = f"prompt is too long: {length} tokens > {context - 1} maximum"
            raise ApiError(400, message, code="context_length_exceeded")
        constraint = getattr(self._params, "structured_outputs", None) or {}
        if isinstance(budget := constraint.get("thinking_budget"), int):
            # An agent sends the same budget, however little room its history has left.
            most = min(room, self._params.max_tokens or room) - _BEHIND_A_THOUGHT
            constraint["thinking_budget"] = min(budget, most) if most >= 0 else None

    async def _whole(self, generation: Generation) -> Any:
        async for _ in self._events(generation):
            pass
        return Encoded(await self._run_through(self._encode_whole(), self._output_tokens))

    async def _events(self, generation: Generation) -> AsyncIterator[list[bytes]]:
        self._reply = self._chat.parsing.new_reply()
        yield await self._run_through(self._encode(self._begin()), 0)
        async for _, output in self._outputs(generation):
            own = output.outputs[0]
            events = self._encode(self._write(own))
            if own.finished() or len(own.token_ids) > LARGE:
                yield await self._run_through(events, self._output_tokens)
            else:
                yield [*events]

    async def _run_through(self, work: Iterator[bytes], tokens: int) -> list[bytes]:
        """A reply's first and last events may repeat the request, so its size counts too."""
        if tokens > LARGE or self._has_large_body:
            return await off_the_loop(work, self._service.writer)
        return [*work]

    def _begin(self) -> Iterator[Event]:
        yield from self._dialect.start(self._model_name, self._prompt_tokens)

    def _encode_whole(self) -> Iterator[bytes]:
        yield json.dumps(self._dialect.whole()).encode()

    def _last_events(self, error: ApiError | None) -> bytes:
        events = self._dialect.fail(error.status_code, error.detail) if error else ()
        return b"".join(self._encode(events))

    def _encode(self, events: Iterable[Event]) -> Iterator[bytes]:
        for event in events:
            if self._body.stream:
                yield f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode()

    def _write(self, own: CompletionOutput) -> Iterator[Event]:
        if own.finish_reason == "abort":  # These APIs have no word for it.
            raise ApiError(503, "The engine was paused before the answer ended. Send it again.")
        in_thought = own.plugin_fields.get("thought_calls", ())
        parts = self._reply.feed(own.text, own.finished(), in_thought)
        self._thought.append(parts.thought)
        yield from self._parts.add(parts)
        if own.finished():
            yield from self._parts.close(is_cut=own.finish_reason == "length")
            yield from self._dialect.finish(self._end(own))

    def _end(self, own: CompletionOutput) -> ReplyEnd:
        stop = own.stop_reason if isinstance(own.stop_reason, str) else None
        reason: Any = own.finish_reason
        if reason == "stop" and self._reply.has_calls and stop is None:
            reason = "tool_calls"
        tokenizer, output = self._service.frontend.inputs.tokenizer("chat"), self._output_tokens
        thought = min(output, len(tokenizer.encode("".join(self._thought), False)))
        return ReplyEnd(reason, stop, self._prompt_tokens, self._cached_tokens, output, thought)


class _Sequencer:
    """Puts the pieces of a reply in parts that follow one another, and tells a dialect of each."""

    def __init__(self, dialect: Dialect) -> None:
        self._dialect, self._count = dialect, 0
        self._open: ReplyPart | None = None
        self._texts = list[str]()

    def add(self, parts: Parts) -> Iterator[Event]:
        yield from self._add_text("thought", parts.thought)
        for piece in parts.answer:
            if isinstance(piece, str):
                yield from self._add_text("text", piece)
                continue
            if "id" in piece:  # Or else the open call goes on.
                yield from self._begin("call", piece["function"]["name"], piece["id"])
            yield from self._grow(piece["function"]["arguments"])

    def _add_text(self, kind: str, text: str) -> Iterator[Event]:
        if text and (self._open is None or self._open.kind != kind):
            yield from self._begin(kind)
        yield from self._grow(text)

    def close(self, is_cut: bool = False) -> Iterator[Event]:
        if part := self._open:
            part.text, part.is_cut = "".join(self._texts), is_cut
            self._open, self._texts = None, []
            yield from self._dialect.close(part)

    def _begin(self, kind: Any, name: str = "", call_id: str = "") -> Iterator[Event]:
        yield from self.close()
        self._open = ReplyPart(self._count, kind, name, call_id)
        self._count += 1
        yield from self._dialect.open(self._open)

    def _grow(self, text: str) -> Iterator[Event]:
        if text and self._open:
            self._texts.append(text)
            yield from self._dialect.grow(self._open, text)
