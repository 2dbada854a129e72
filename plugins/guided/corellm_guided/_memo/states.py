"""Reduces a prefix of legal JSON to the part that bears on what may follow it.

Two prefixes with equal states have the same continuations under their schema, and so the same
mask. A state never decides what is legal: it only forgets what cannot matter, such as finished
values. Where that is hard to tell, it is `Opaque` until the value ends. Fields that are not
compared follow from those that are, or stand for any text with the same future.
"""

from __future__ import annotations

import json
import math
import re
from dataclasses import dataclass, field
from typing import Any

from corellm_guided._memo.branches import only_branch
from corellm_guided._regex import tree
from corellm_guided._regex.completion import Progress
from corellm_guided._schema.logic import types_of
from corellm_guided._schema.lowering import BOUNDS

_MAX_DEPTH = 32
_MAX_TEXT = 256
_MAX_ALTERNATIVES = 64
_EXACT_INTEGERS = 2**53
_SPACES = b" \t\n\r"
_AFTER_SCALAR = _SPACES + b",]}"
_KEY, _VALUE = b"key", b"value"
_UNLISTED = b'"'  # stands for any key that the schema does not name
_KINDS = {b"{": "object", b"[": "array", b'"': "string"}
# With any other keyword, such as a count of properties, earlier parts of a value may matter.
_UNDERSTOOD = {
    *("$defs", "type", "enum", "properties", "required", "additionalProperties"),
    *("items", "prefixItems", "minItems", "maxItems", "pattern", "minLength", "maxLength", *BOUNDS),
}
_WHOLE_CHAR = re.compile(
    rb"[^\\\x80-\xff]|\\[^u]|\\u....|[\xc0-\xdf].|[\xe0-\xef]..|[\xf0-\xff]...", re.S
)


@dataclass(frozen=True, eq=False)
class Document:
    schema: dict[str, Any]
    spaces_alike: bool
    """Whether only the length of a run of whitespace matters."""


@dataclass(frozen=True, slots=True)
class Frame:
    """An open object or array, or the document around them all."""

    parent: Frame | None
    opener: bytes
    at: Any
    """The index of an array's item, or an object's last key, since keys come in a fixed order."""
    node: dict[str, Any] = field(compare=False)
    document: Document = field(compare=False)
    depth: int = field(compare=False)

    def moved(self, at: Any) -> Frame:
        return Frame(self.parent, self.opener, at, self.node, self.document, self.depth)

    def next_item(self) -> Frame:
        node = self.node
        counted = max(node.get("minItems", 0), len(node.get("prefixItems", ())))
        return self.moved(self.at + 1) if "maxItems" in node or self.at < counted else self

    def listed(self) -> list[bytes]:
        names = [*self.node.get("properties", ()), *self.node.get("required", ())]
        return [name.encode(errors="surrogatepass") for name in names]

    def member(self) -> Any:
        """The schema of the value that comes next."""
        node = self.node
        if self.opener == b"[":
            first = node.get("prefixItems", ())
            return first[self.at] if self.at < len(first) else node.get("items", True)
        if self.opener == b"{":
            others = node.get("additionalProperties", True)
            name = None if self.at == _UNLISTED else self.at.decode()
            return node.get("properties", {}).get(name, others)
        return node


@dataclass(frozen=True, slots=True)
class Between:
    """Outside any key or scalar."""

    frame: Frame
    last: bytes
    """The punctuation before it, or whether a key or a value has just ended."""
    spaces: bytes = b""

    def after(self, byte: bytes) -> State:
        frame = self.frame
        if byte in _SPACES:
            if len(self.spaces) > _MAX_TEXT:
                return Opaque(frame.parent or frame, depth=1)
            space = b" " if frame.document.spaces_alike else byte
            return Between(frame, self.last, self.spaces + space)
        if byte in b"]}":
            return Between(frame.parent or frame, _VALUE)
        if byte in b",:":
            return Between(frame.next_item() if frame.opener == b"[" else frame, byte)
        if frame.opener == b"{" and self.last != b":":
            return Key(frame, b"")
        return _begin_value(frame, byte)


@dataclass(frozen=True, slots=True)
class Key:
    """In a key that may still become a listed one."""

    frame: Frame
    text: bytes

    def after(self, byte: bytes) -> State:
        frame, text = self.frame, self.text + byte
        if byte == b"\\" or len(text) > _MAX_TEXT:
            return Opaque(frame.parent or frame, depth=1, quoted=True).after(byte)
        closed = frame.node.get("additionalProperties") is False
        if byte == b'"':
            is_listed = closed or self.text in frame.listed()
            return Between(frame.moved(self.text if is_listed else _UNLISTED), _KEY)
        if closed or any(name.startswith(text) for name in frame.listed()):
            return Key(frame, text)
        state: State = String(frame.moved(_UNLISTED), _KEY, {})
        for at in range(len(text)):
            state = state.after(text[at : at + 1])
        return state


@dataclass(frozen=True, slots=True)
class String:
    frame: Frame
    role: bytes
    node: dict[str, Any] = field(compare=False)
    length: int = 0
    progress: Progress | None = None
    """Its place in its pattern, if it has one."""
    partial: bytes = b""
    """An unfinished escape or character."""

    def after(self, byte: bytes) -> State:
        frame, node, unit = self.frame, self.node, self.partial + byte
        if unit == b'"':
            return Between(frame, self.role)
        if not _WHOLE_CHAR.fullmatch(unit):
            return String(frame, self.role, node, self.length, self.progress, unit)
        char = json.loads(b'"%b"' % unit) if unit[:1] == b"\\" else unit.decode(errors="replace")
        if "\ud800" <= char <= "\udfff":
            return self._opaque()
        progress = self.progress
        if progress is not None:
            progress = node["pattern"].automaton.move(progress, char)
            if not 0 < len(progress) <= _MAX_ALTERNATIVES:
                return self._opaque()
        counted = "maxLength" in node or self.length < node.get("minLength", 0)
        return String(frame, self.role, node, self.length + counted, progress)

    def _opaque(self) -> Opaque:
        if self.role == _KEY:
            return Opaque(self.frame.parent or self.frame, depth=1, quoted=True)
        return Opaque(self.frame, quoted=True)


@dataclass(frozen=True, slots=True)
class Literal:
    """In one of a few scalars, whose whole text is the state."""

    frame: Frame
    text: bytes

    def after(self, byte: bytes) -> State:
        quoted = self.text.startswith(b'"')
        if quoted and byte == b'"':
            return Between(self.frame, _VALUE)
        if not quoted and byte in _AFTER_SCALAR:
            return Between(self.frame, _VALUE).after(byte)
        if byte == b"\\" or len(self.text) > _MAX_TEXT:
            return Opaque(self.frame, quoted=quoted).after(byte)
        return Literal(self.frame, self.text + byte)


@dataclass(frozen=True, slots=True)
class Number:
    """In a number without bounds, or in an integer."""

    frame: Frame
    form: Any
    text: bytes = field(compare=False)
    bounds: tuple[bytes, ...] = field(compare=False)
    """The digits of the integers at which its range may end."""

    def after(self, byte: bytes) -> State:
        if byte in _AFTER_SCALAR:
            return Between(self.frame, _VALUE).after(byte)
        text, bounds = self.text + byte, self.bounds
        shape = re.sub(rb"[1-9]\d*|\d\d+", b"1", text)
        digits = text.lstrip(b"-")
        starts = [bound[: len(digits)] for bound in bounds if len(bound) >= len(digits)]
        order = tuple((len(digits), digits < start, digits == start) for start in starts)
        return Number(self.frame, (shape, order), text, bounds)


@dataclass(frozen=True, slots=True)
class Opaque:
    """In a value that is followed only to find its end. Equal ones may have different masks."""

    frame: Frame
    depth: int = 0
    quoted: bool = False
    escaped: bool = False

    def after(self, byte: bytes) -> State:
        frame, depth = self.frame, self.depth
        if self.quoted:
            if self.escaped or byte != b'"':
                return Opaque(frame, depth, True, byte == b"\\" and not self.escaped)
        elif byte == b'"':
            return Opaque(frame, depth, True)
        elif byte in b"[{":
            depth += 1
        elif not depth:
            return Between(frame, _VALUE).after(byte) if byte in _AFTER_SCALAR else self
        elif byte in b"]}":
            depth -= 1
        return Opaque(frame, depth) if depth else Between(frame, _VALUE)


State = Between | Key | String | Literal | Number | Opaque


def first_state(schema: dict[str, Any], whitespace: tree.Tree) -> State:
    """For a lowered schema."""
    while isinstance(whitespace, tree.Repeat):
        whitespace = whitespace.item
    document = Document(schema, isinstance(whitespace, tree.Chars))
    return Between(Frame(None, b"", None, schema, document, 0), b"")


def _begin_value(frame: Frame, byte: bytes) -> State:
    if byte in b"tfn":
        return Literal(frame, byte)
    kind, document = _KINDS.get(byte, "number"), frame.document
    node = only_branch(frame.member(), kind, document.schema.get("$defs", {}))
    if node is None or not node.keys() <= _UNDERSTOOD or frame.depth >= _MAX_DEPTH:
        return Opaque(frame).after(byte)
    if kind in ("object", "array"):
        if "enum" in node:
            return Opaque(frame).after(byte)
        at = 0 if kind == "array" else None
        return Between(Frame(frame, byte, at, node, document, frame.depth + 1), byte)
    if "enum" in node:
        return Literal(frame, byte)
    if kind == "string":
        progress = node["pattern"].automaton.start if "pattern" in node else None
        return String(frame, _VALUE, node, progress=progress)
    bounds = [node[key] for key in BOUNDS if key in node]
    if bounds and ("number" in types_of(node) or max(map(abs, bounds)) >= _EXACT_INTEGERS):
        return Opaque(frame)
    near = {abs(math.floor(bound) + step) for bound in bounds for step in (-1, 0, 1)}
    return Number(frame, None, b"", tuple(b"%d" % bound for bound in sorted(near))).after(byte)
