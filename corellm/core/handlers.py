"""Calls each plugin's request handler, for the requests that it has claimed."""

from collections.abc import Iterable
from hashlib import sha256

from corellm.core.request import Request
from corellm.plugins import RequestHandler
from corellm.plugins.discovery import blame


class Handlers:
    def __init__(self, by_plugin: dict[str, RequestHandler]) -> None:
        self.by_plugin = by_plugin
        self._foreseers = {
            name: handler
            for name, handler in by_plugin.items()
            if getattr(type(handler), "foresee", None) not in (None, RequestHandler.foresee)
        }

    def prepare(self, request: Request) -> None:
        keys = [b"salt:" + request.cache_key]
        for name, handler in self.by_plugin.items():
            with blame(name, ValueError):
                prepared = handler.prepare(request)
            if prepared is not None:
                request.states[name] = prepared.state
                if prepared.cache_key:
                    keys.append(name.encode() + b"\0" + prepared.cache_key)
        request.cache_key = b"".join(sha256(key).digest() for key in keys)

    def can_admit(self, request: Request) -> bool:
        for name, state in request.states.items():
            try:
                if not self.by_plugin[name].can_admit(request, state):
                    return False
            except Exception as error:
                request.fail(f"Plugin {name!r} could not run the request: {error}")
                return False
        return True

    def on_admit(self, request: Request) -> None:
        for name, state in request.states.items():
            with blame(name):
                self.by_plugin[name].on_admit(request, state)

    def may_foresee(self, request: Request, other_processors: Iterable[str]) -> bool:
        """Not where code that nobody asked to expect drafts would see their rows."""
        names = self._foreseers.keys() & request.states.keys()
        return bool(names) and names.issuperset(other_processors)

    def foresee(self, request: Request) -> list[int] | None:
        """The first guess that a handler makes, or None if none wants to be asked soon."""
        guess = None
        for name, handler in self._foreseers.items():
            if name in request.states and not guess:
                try:
                    if (tokens := handler.foresee(request, request.states[name])) is not None:
                        guess = [int(token) for token in tokens]
                except Exception as error:
                    request.fail(f"Plugin {name!r} failed: {type(error).__name__}: {error}")
        return guess

    def on_release(self, request: Request) -> None:
        for name, state in request.states.items():
            with blame(name):
                self.by_plugin[name].on_release(request, state)

    def on_close(self, request: Request) -> None:
        states, request.states = request.states, {}
        for name, state in states.items():
            with blame(name):
                self.by_plugin[name].on_close(request, state)
