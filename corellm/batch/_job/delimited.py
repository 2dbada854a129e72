"""Reads CSV and TSV. The header is the line that holds the columns that the job needs."""

import csv
import itertools
import logging
import re
import statistics
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from corellm.batch._job.rows import Row, fold, missing_columns
from corellm.batch._job.text import Text

logger = logging.getLogger("corellm")

_SEPARATORS = ",;\t|"
_NONE = "\udc00"  # the separator of a table with one column. No decoded text holds it.
_SAMPLE = 100  # the records among which the header must be
_LONGEST_CELL = 2**24  # so that a quote that never closes cannot take the file into memory


@dataclass
class _Record:
    line: int
    cells: list[str]
    error: str | None = None


@dataclass
class _Header:
    """One way to read the top of the file."""

    separator: str
    record: _Record
    above: list[_Record]
    below: list[_Record]

    @property
    def names(self) -> list[str]:
        return [name for cell in self.record.cells if (name := cell.strip())]

    @property
    def folded(self) -> set[str]:
        return {fold(name.strip('"')) for name in self.names}  # a space may precede the quote

    @property
    def usual_width(self) -> int:
        return statistics.mode([len(record.cells) for record in self.below] or [0])

    @property
    def fits(self) -> bool:
        return len(self.names) > 1 and 0 <= self.usual_width - len(self.record.cells) <= 1

    def rank(self) -> tuple[bool, int, int]:
        return self.fits, -self.record.line, len(self.record.cells)

    def rows_above(self) -> list[_Record]:
        """Those that cannot pass for a title, which is narrower than the header or is prose."""
        own = self.record.cells
        return [
            record
            for record in self.above
            if sum(map(bool, map(str.strip, record.cells))) >= max(2, len(self.names))
            and not (_is_padded(record.cells) and not _is_padded(own))
        ]


class Delimited:
    def __init__(self, text: Text, usual: str, wanted: Sequence[Sequence[str]]) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
        text.check_encoding()
        self._text = text
        header = self._find_header(usual, wanted)
        cells = header.record.cells
        self._separator = header.separator if len(cells) > 1 else _NONE
        self._padded = _is_padded(cells)
        self._line = header.record.line
        self._widest = max(len(cells), header.usual_width)
        self._fenced = any(r.cells[0].startswith("```") for r in header.above if r.cells)
        records = self._records(self._separator, self._padded)
        self._header = next(record.cells for record in records if record.line >= self._line)
        self.columns = self._name_columns(self._header, wanted)
        if header.above:
            logger.warning("The header is on line %d. What is above it is left out.", self._line)

    def _find_header(self, usual: str, wanted: Sequence[Sequence[str]]) -> _Header:
        told = re.fullmatch(r'"?sep=([^"\s]|\t)"?\s*', next(self._text.lines(), ""), re.IGNORECASE)
        ways = []
        for separator in told[1] if told else dict.fromkeys(usual + _SEPARATORS):
            top = list(itertools.islice(self._records(separator), bool(told), _SAMPLE))
            ways += [_Header(separator, r, top[:i], top[i + 1 :]) for i, r in enumerate(top)]
        if not ways:
            raise ValueError(f"{self._text.path} has no rows.")
        if found := [way for way in ways if _holds(way, wanted)]:
            return self._choose(found, wanted)
        names = [name.strip('"') for name in max(ways, key=_Header.rank).names]
        raise ValueError(f"{self._text.path} {missing_columns(wanted, names)}")

    def _choose(self, found: list[_Header], wanted: Sequence[Sequence[str]]) -> _Header:
        """The first line with the names that are wanted. But a title or a value may be one too."""
        first = max(found, key=lambda way: (-way.record.line, way.rank()))
        line = first.record.line
        if (rows := first.rows_above()) and rows[-1].line == line - 1:
            raise ValueError(
                f"{self._text.path}: line {line} has the name of a column that the job needs, but "
                f"line {rows[0].line} may be the header. Name one of its columns with "
                "--prompt-column, or if it is a title, delete it."
            )
        needed = {fold(name) for alternatives in wanted for name in alternatives}
        for way in sorted(found, key=_Header.rank, reverse=True):
            if way.record.line > line and way.fits and not way.rows_above():
                is_next = way.above[-1].line == line
                shares_a_name = needed & way.folded & first.folded
                if is_next and shares_a_name:
                    return way
                if is_next or shares_a_name:
                    raise ValueError(
                        f"{self._text.path}: the header may be line {line} or {way.record.line}. "
                        "Delete any title, or put values that hold a separator in quotes."
                    )
        return first

    def _name_columns(self, cells: list[str], wanted: Sequence[Sequence[str]]) -> list[str]:
        names = [cell.strip() for cell in cells]
        while not names[-1]:
            names.pop()
        needed = {fold(name) for alternatives in wanted for name in alternatives}
        for index, name in enumerate(names):
            if name in names[:index] and fold(name) in needed:
                raise ValueError(f"{self._text.path} has two columns named {name!r}. Rename one.")
            while not names[index] or names.index(names[index]) < index:
                names[index] = f"{names[index] or 'column'}_{index + 1}"
        return names

    def _records(self, separator: str, padded: bool = False) -> Iterator[_Record]:
        """All but the blank ones. After a stray quote, reading goes on at the next line."""
        lines, again, taken, number = self._text.lines(), deque[str](), list[str](), 1

        def take() -> str:
            taken.append(again.popleft() if again else next(lines, ""))
            return taken[-1]

        def start() -> Iterator[list[str]]:
            how = {"delimiter": separator, "skipinitialspace": padded, "strict": True}
            return csv.reader(iter(take, ""), **how)  # type: ignore[arg-type]

        reader = start()
        while True:
            try:
                record = _Record(number, next(reader))
            except StopIteration:
                return
            except csv.Error as error:
                again.extendleft(filter(None, reversed(taken[1:])))
                del taken[1:]
                reader, record = start(), _Record(number, taken[0].rstrip("\n").split(separator))
                if separator not in ("\t", _NONE):  # those are often written with no quoting
                    record.error = (
                        f"A quote is out of place ({error}). Put the whole value in quotes, "
                        "and double each quote inside it."
                    )
            tabs = len(record.cells) - 1 if separator == "\t" else 0
            if tabs and len(taken) > 1 and all(text.count("\t") == tabs for text in taken):
                record.error = (
                    f"Lines {number} to {number + len(taken) - 1} may be rows, or one row with a "
                    "value in quotes. If they are rows, put the value that begins with a quote in "
                    "quotes, and double those inside it. If not, use CSV or JSONL."
                )
            record.error = self._text.damage("".join(taken)) or record.error
            number += len(taken)
            taken.clear()
            if any(map(str.strip, record.cells)):
                yield record

    def __iter__(self) -> Iterator[Row]:
        width = len(self.columns)
        for record in self._records(self._separator, self._padded):
            cells, error = record.cells, record.error
            repeats_header = width > 1 and cells == self._header
            if record.line <= self._line or repeats_header or (self._fenced and cells == ["```"]):
                continue
            if not error and (len(cells) > self._widest or any(map(str.strip, cells[width:]))):
                error = (
                    f"The row has {len(cells)} values, and the header has {width} names. "
                    f"Put a value that holds {self._separator!r} in quotes."
                )
            values = itertools.zip_longest(self.columns, cells[:width])
            yield Row(record.line, dict(values), error)


def _holds(way: _Header, wanted: Sequence[Sequence[str]]) -> bool:
    return all(any(fold(name) in way.folded for name in alternatives) for alternatives in wanted)


def _is_padded(cells: list[str]) -> bool:
    return len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:] if cell)
