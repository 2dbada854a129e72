"""From a row of a table to its prompt."""

import json
import math
import re
from collections.abc import Collection, Mapping
from typing import Any

from corellm.batch._job.formats import as_text
from corellm.batch._job.options import TableOptions
from corellm.batch._job.rows import find_column, fold
from corellm.batch._job.text import read_text

_USUAL_COLUMNS = ("prompt", "messages", "text")
_NAME = r"[^\W\d][^{}\"\n]*|\d+"
_FIELD = re.compile(rf"\{{(\{{(?:{_NAME})\}})\}}|\{{ *({_NAME})\}}")  # {{kept}} or {column}


class Prompts:
    def __init__(self, options: TableOptions) -> None:
        ways = options.prompt_column, options.template, options.template_file
        if sum(way is not None for way in ways) > 1:
            raise ValueError("Give only one of --prompt-column, --template and --template-file.")
        self.template, self._adapter_column = options.template, options.adapter_column
        if options.template_file is not None:
            self.template = read_text("--template-file", options.template_file).removesuffix("\n")
        given = options.prompt_column
        self._names: tuple[str, ...] = _USUAL_COLUMNS if given is None else (given,)
        self.wanted: list[tuple[str, ...]] = [self._names]
        """The columns that the input needs. Each entry lists names, of which any will do."""
        if self.template is not None:
            self.wanted = [(name.strip(),) for _, name in _FIELD.findall(self.template) if name]
            if not self.wanted:
                raise ValueError("The template names no column. Write one as {name}.")
        if self._adapter_column is not None:
            self.wanted.append((self._adapter_column,))

    def settle(self, columns: Collection[str]) -> None:
        """Choose the prompt's column once, so that a row that lacks it cannot use another."""
        present = set(map(fold, columns))
        self._names = tuple(name for name in self._names if fold(name) in present)[:1]

    def prompt(self, values: Mapping[str, Any]) -> str | list[Any]:
        """Text, token ids, or the messages of a chat."""
        if self.template is not None:
            return self._fill(self.template, values)
        value = _required(self._names[0], values)
        if isinstance(value, str) and fold(self._names[0]) == "messages":
            value = _messages(value)
        if isinstance(value, dict | bytes):
            raise ValueError(f"A prompt is text, messages or token ids, got {value!r:.100}.")
        if not (value if isinstance(value, list) else as_text(value).strip()):
            raise ValueError(f"The column {self._names[0]!r} is empty.")
        return _without_nulls(value) if isinstance(value, list) else as_text(value)

    def _fill(self, template: str, values: Mapping[str, Any]) -> str:
        used = []

        def replace(field: re.Match[str]) -> str:
            if field[1]:
                return field[1]
            used.append(as_text(_required(field[2].strip(), values)))
            return used[-1]

        text = _FIELD.sub(replace, template)
        if not "".join(used).strip():
            raise ValueError("Every column that the template names is empty.")
        return text

    def adapter(self, values: Mapping[str, Any]) -> str:
        """Empty for the base model."""
        value = None if self._adapter_column is None else _value(self._adapter_column, values)
        return "" if value is None else as_text(value).strip()


def _value(name: str, values: Mapping[str, Any]) -> Any:
    column = find_column(name, values)
    value = None if column is None else values[column]
    return None if isinstance(value, float) and math.isnan(value) else value  # pandas' null


def _required(name: str, values: Mapping[str, Any]) -> Any:
    if (value := _value(name, values)) is None:
        raise ValueError(f"The column {name!r} is null or missing.")
    return value


def _messages(text: str) -> Any:
    try:
        messages = json.loads(text)
    except (ValueError, RecursionError):
        messages = None
    if not isinstance(messages, list):
        raise ValueError(f"The column 'messages' must hold a JSON list, got {text!r:.100}.")
    return messages


def _without_nulls(items: list[Any]) -> list[Any]:
    """Parquet gives every message the keys of all the others."""
    return [
        {k: v for k, v in item.items() if v is not None} if isinstance(item, dict) else item
        for item in items
    ]
