"""Tool calls that are JSON arguments between a fixed opening and a fixed ending.

The grammar makes the model write each opening exactly, so the parser need only find it, and then
count brackets.
"""

import json
from typing import Any, ClassVar

from corellm.plugins import ToolCallDelta, ToolChoice, ToolParser
from corellm_parsers._text import undecided_from


class _JsonCalls(ToolParser):
    trigger: ClassVar[str]
    """Free text that reaches this must go on as a call."""
    before_name: ClassVar[str]
    after_name: ClassVar[str]
    ending: ClassVar[str]
    separator: ClassVar[str]

    def __init__(self, choice: ToolChoice) -> None:
        super().__init__(choice)
        self._names = {self._opening(name): name for name in choice.parameters}
        self._held, self._calls = "", 0
        self._after_call = self._only_content = False
        self._arguments: _ObjectEnd | None = None

    @classmethod
    def _opening(cls, name: str) -> str:
        return cls.before_name + json.dumps(name) + cls.after_name

    def constraint(self) -> dict[str, Any]:
        choice = self.choice
        tags = [
            {
                "type": "tag",
                "begin": opening,
                "content": _json(choice.parameters[name]),
                "end": self.ending,
            }
            for opening, name in self._names.items()
        ]
        calls = {"tags": tags, "stop_after_first": not choice.parallel}
        only_calls = calls | {"type": "tags_with_separator", "separator": self.separator}
        form: dict[str, Any] = only_calls | {"at_least_one": True}
        if not choice.required and choice.answer_schema is not None:
            form = {"type": "or", "elements": [form, _json(choice.answer_schema)]}
        elif not choice.required:
            form = calls | {"type": "triggered_tags", "triggers": [self.trigger]}
        return {"structural_tag": {"type": "structural_tag", "format": form}}

    def feed(self, text: str, final: bool) -> list[str | ToolCallDelta]:
        text, self._held = self._held + text, ""
        pieces: list[str | ToolCallDelta] = []
        while text:
            if self._arguments is not None:
                text = self._read_arguments(self._arguments, text, pieces)
            elif self._after_call:
                text = self._skip_ending(text, final)
            else:
                text = self._read_content(text, final, pieces)
        return [piece for piece in pieces if piece]

    def _read_content(self, text: str, final: bool, pieces: list[Any]) -> str:
        """Blanks before a call are dropped, so they are held until it is known what follows."""
        # A JSON answer may hold anything, so beside one, calls count only at the very start.
        anchored = self.choice.answer_schema is not None and self._calls == 0
        found = [(at, opening) for opening in self._names if (at := text.find(opening)) >= 0]
        if found and not self._only_content and not (anchored and min(found)[0] > 0):
            at, opening = min(found)
            pieces += [text[:at].rstrip(), ToolCallDelta(self._calls, self._names[opening], "")]
            self._arguments, self._calls = _ObjectEnd(), self._calls + 1
            return text[at + len(opening) :]
        end = undecided_from(text, self._names)
        if final and text.startswith(self.trigger, end) and not (anchored and end > 0):
            text = text[:end].rstrip()  # a call that was cut off in its opening is no content
        self._only_content |= anchored and end > 0
        end = len(text) if final or self._only_content else len(text[:end].rstrip())
        pieces.append(text[:end])
        self._held = text[end:]
        return ""

    def _read_arguments(self, arguments: "_ObjectEnd", text: str, pieces: list[Any]) -> str:
        end = arguments.find(text)
        pieces.append(ToolCallDelta(self._calls - 1, None, text[:end]))
        if end is None:
            return ""
        self._arguments, self._after_call = None, True
        return text[end:]

    def _skip_ending(self, text: str, final: bool) -> str:
        rest = text.removeprefix(self.ending).lstrip(self.separator + " \n")
        if not rest or self.ending.startswith(text):
            self._held = "" if final else text
            return ""
        self._after_call = False
        return rest


class _ObjectEnd:
    """Finds where a JSON object ends, in text that comes in pieces."""

    def __init__(self) -> None:
        self._depth, self._in_string, self._escaped = 0, False, False

    def find(self, text: str) -> int | None:
        for at, character in enumerate(text):
            if self._escaped:
                self._escaped = False
            elif character == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                self._escaped = character == "\\"
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if self._depth == 0:
                    return at + 1
        return None


def _json(schema: Any) -> dict[str, Any]:
    return {"type": "json_schema", "json_schema": schema}


class Hermes(_JsonCalls):
    """Qwen's and Hermes' format."""

    markers = ("<tool_call>", "</tool_call>")
    trigger, separator = "<tool_call>", "\n"
    before_name, after_name, ending = '<tool_call>\n{"name": ', ', "arguments": ', "}\n</tool_call>"


class Llama3Json(_JsonCalls):
    """Llama 3's format: a bare JSON object."""

    trigger, separator = '{"name": ', "; "
    before_name, after_name, ending = '{"name": ', ', "parameters": ', "}"
