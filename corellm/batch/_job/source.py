"""The input file. It is read once to check and count it, and again as the job runs."""

import hashlib
import itertools
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from corellm.batch._job.delimited import Delimited
from corellm.batch._job.jsonl import JsonLines
from corellm.batch._job.options import FileOptions, Format
from corellm.batch._job.prompts import Prompts
from corellm.batch._job.rows import Reader, Row, find_column, missing_columns
from corellm.batch._job.text import Text

SUFFIXES: dict[str, Format] = {
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "jsonl"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    ".csv": "csv",
    ".tsv": "tsv",
}
_UNREADABLE = {
    b"PK\x03\x04": "a workbook or a zip archive. Save it as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "a workbook. Save it as CSV",
    **dict.fromkeys([b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ"], "compressed. Unpack it"),
}


class Source:
    def __init__(self, options: FileOptions, prompts: Prompts) -> None:
        self.path = local_path("input", options.input_file)
        if not self.path.is_file():
            problem = "is not a regular file" if self.path.exists() else "does not exist"
            raise ValueError(f"The input {self.path} {problem}. Give one file, saved on disk.")
        self._stamp = self._current_stamp()
        self.format = options.input_format or _format(self.path, options.encoding)
        self.reader = self._open(options.encoding, prompts)
        sample = itertools.islice(self.reader, 100) if self.format == "jsonl" else ()
        self.has_requests = any(_is_request(row.values) for row in sample)
        """Whether it holds OpenAI batch lines, and not a table."""
        self.total = 0
        self.columns: list[str] = []
        self.adapter_folders: set[str] = set()
        self._scan(prompts)
        with self.path.open("rb") as file:
            self.digest = hashlib.file_digest(file, "sha256").hexdigest()

    def _open(self, encoding: str | None, prompts: Prompts) -> Reader:
        if self.format == "parquet":
            from corellm.batch._job.parquet import Parquet

            if encoding:
                raise ValueError("--encoding cannot be used: the input is Parquet.")
            return Parquet(self.path)
        if self.format == "jsonl":
            return JsonLines(Text(self.path, encoding))
        usual = "\t" if self.format == "tsv" else ","
        return Delimited(Text(self.path, encoding), usual, prompts.wanted)

    def _scan(self, prompts: Prompts) -> None:
        columns, first_error = dict.fromkeys(self.reader.columns), None
        for row in self.reader:
            self.total += 1
            columns |= dict.fromkeys(row.values)
            if row.error and not first_error:
                first_error = f"line {row.line}: {row.error}"
            with suppress(ValueError):  # that row will fail in its turn
                if (name := prompts.adapter(row.values)) and os.path.isdir(name):
                    self.adapter_folders.add(name)
        self.columns = list(columns)
        if not self.total:
            raise ValueError(f"{self.path} has no rows.")
        if first_error and not columns:
            raise ValueError(f"No line of {self.path} is usable as JSON Lines. See {first_error}")
        if not self.has_requests:
            if problem := missing_columns(prompts.wanted, columns):
                raise ValueError(f"{self.path} {problem}")
            prompts.settle(columns)
            for names in prompts.wanted:  # an ambiguous name would fail every row
                for name in names:
                    if find_column(name, self.reader.columns):
                        break

    def __iter__(self) -> Iterator[Row]:
        for row in self.reader:
            self.check_unchanged()
            yield row
        self.check_unchanged()

    def _current_stamp(self) -> tuple[int, int]:
        status = self.path.stat()
        return status.st_size, status.st_mtime_ns

    def check_unchanged(self) -> None:
        if self._current_stamp() != self._stamp:
            raise ValueError(f"{self.path} changed while the job ran. Restore it to resume.")


def local_path(role: str, name: str | None) -> Path:
    if not name:
        raise ValueError(f"Name the {role} file, with -{role[0]}.")
    if "://" in name or name == "-":
        raise ValueError(f"The {role} must be a file on this machine, got {name!r}.")
    return Path(name).expanduser()


def _format(path: Path, encoding: str | None) -> Format:
    with path.open("rb") as file:
        start = file.read(8)
    for magic, what in _UNREADABLE.items():
        if start.startswith(magic):
            raise ValueError(f"{path} is {what}.")
    if start.startswith(b"PAR1"):
        return "parquet"
    if named := SUFFIXES.get(path.suffix.lower()):
        return named
    first = next(filter(str.strip, Text(path, encoding).lines()), "")
    return "jsonl" if first.lstrip().startswith(("{", "[")) else "csv"


def _is_request(values: dict[str, Any]) -> bool:
    """A table of web pages has a url and a body too."""
    addressed = "custom_id" in values or str(values.get("url")).startswith("/")
    return addressed and (
        isinstance(values.get("body"), dict) or {"method", "url"} <= values.keys()
    )
