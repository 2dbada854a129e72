"""Reads JSON Lines."""

import json
import re
from collections.abc import Iterator, Sequence

from corellm.batch._job.rows import Row
from corellm.batch._job.text import Text

_ARRAY = re.compile(r"\s*\[\s*(\{|$)")
_DEEPEST = 200  # what is read must also be written, by code that recurses


class JsonLines:
    columns: Sequence[str] = ()

    def __init__(self, text: Text) -> None:
        self._text = text
        first = next(filter(str.strip, text.lines()), "")
        if _ARRAY.match(first):
            raise ValueError(
                f"{text.path} is one JSON array, and must hold one object a line. "
                "`jq -c '.[]'` converts it."
            )
        if first.strip() == "{":
            raise ValueError(
                f"{text.path} spreads an object over several lines, and must hold one a line. "
                "`jq -c .` converts it."
            )

    def __iter__(self) -> Iterator[Row]:
        for number, line in enumerate(self._text.lines(), 1):
            if (line := line.strip()) and not line.startswith("```"):  # as pasted from a chat
                yield self._row(number, line)

    def _row(self, number: int, line: str) -> Row:
        if problem := self._text.damage(line):
            return Row(number, {}, problem)
        try:
            value = json.loads(line.removesuffix(","), strict=False)  # a typed tab is welcome
        except json.JSONDecodeError as error:
            reason = error.msg.removesuffix(" at")
            return Row(number, {}, f"Not valid JSON: {reason} at character {error.pos + 1}.")
        except (ValueError, RecursionError) as error:
            return Row(number, {}, f"Not usable JSON: {error}.")
        if not isinstance(value, dict):
            return Row(number, {}, f"A line must be a JSON object, got {line:.60}.")
        if line.count("[") + line.count("{") > _DEEPEST and _too_deep(value):
            return Row(number, {}, f"The line is nested more than {_DEEPEST} deep.")
        return Row(number, value)


def _too_deep(value: object) -> bool:
    level = [value]
    for _ in range(_DEEPEST):
        nested = (each for each in level if isinstance(each, dict | list))
        level = [x for each in nested for x in (each.values() if isinstance(each, dict) else each)]
        if not level:
            return False
    return True
