"""Follows a prefix of legal JSON, to know what kind of thing comes next."""

from __future__ import annotations

import enum
import json
import re
from typing import NamedTuple

from corellm_guided._closing.shapes import Shape

_INSIDE_STRING = re.compile(rb'(?:[^"\\]+|\\.)*\\?', re.S)
_SCALAR = re.compile(rb"[^\s,\]}]*")


class Next(enum.Enum):
    VALUE = enum.auto()
    KEY = enum.auto()
    COLON = enum.auto()
    SEPARATOR = enum.auto()
    """A comma, a closing bracket or the end of the document."""
    REST_OF_STRING = enum.auto()
    REST_OF_KEY = enum.auto()
    REST_OF_SCALAR = enum.auto()


class Frame(NamedTuple):
    """An open object or array."""

    closer: bytes
    shape: Shape
    parent: Frame | None
    keys: frozenset[bytes] = frozenset()
    commas: int = 0


class Place(NamedTuple):
    next: Next
    shape: Shape
    """That of the value which is open, or comes next."""
    frame: Frame | None = None
    text: bytes = b""
    """The open string, with its quote, or the open scalar."""

    @property
    def in_string(self) -> bool:
        return self.next in (Next.REST_OF_STRING, Next.REST_OF_KEY)

    def string_end(self, data: bytes, start: int = 0) -> int:
        """Where in `data` the open string's closing quote is, or `len(data)`."""
        escaped = (len(self.text) - len(self.text.rstrip(b"\\"))) % 2
        found = _INSIDE_STRING.match(data, start + escaped)
        return found.end() if found else len(data)

    def after(self, data: bytes) -> Place:
        place, at = self, 0
        while at < len(data):
            if place.in_string:
                end = place.string_end(data, at)
                place = place._replace(text=place.text + data[at : end + 1])
                place, at = place._closed() if end < len(data) else place, end + 1
            elif place.next is Next.REST_OF_SCALAR:
                end = at + len(_SCALAR.findall(data, at)[0])
                place, at = place._replace(text=place.text + data[at:end]), end
                place = place._closed() if end < len(data) else place
            else:
                place, at = place._step(data[at : at + 1]), at + 1
        return place

    def _closed(self) -> Place:
        frame = self.frame
        if self.next is not Next.REST_OF_KEY or frame is None:
            return Place(Next.SEPARATOR, self.shape, frame)
        shape = frame.shape.member(json.loads(self.text.decode(errors="replace"), strict=False))
        return Place(Next.COLON, shape, frame._replace(keys=frame.keys | {self.text}))

    def _step(self, char: bytes) -> Place:
        frame, shape = self.frame, self.shape
        if char.isspace():
            return self
        if char == b"{":
            return Place(Next.KEY, shape, Frame(b"}", shape, frame))
        if char == b"[":
            return Place(Next.VALUE, shape.item(0), Frame(b"]", shape, frame))
        if char == b":":
            return Place(Next.VALUE, shape, frame)
        if frame is not None and char == frame.closer:
            return Place(Next.SEPARATOR, frame.shape, frame.parent)
        if frame is not None and char == b",":
            frame = frame._replace(commas=frame.commas + 1)
            if frame.closer == b"}":
                return Place(Next.KEY, frame.shape, frame)
            return Place(Next.VALUE, frame.shape.item(frame.commas), frame)
        if char != b'"':
            return Place(Next.REST_OF_SCALAR, shape, frame, char)
        return Place(
            Next.REST_OF_KEY if self.next is Next.KEY else Next.REST_OF_STRING, shape, frame, char
        )
