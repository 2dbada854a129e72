"""A job's output, and the folder beside it that lets the job resume."""

import fcntl
import json
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from corellm.batch._job.formats import Sheet, json_line
from corellm.batch._job.identity import differences
from corellm.batch._job.journal import Changed, Journal, sync
from corellm.batch._job.options import Format
from corellm.batch._job.rows import Status
from corellm.batch._job.source import SUFFIXES, Source, local_path
from corellm.inputs import random_uuid

VERSION = 1
_KEYS = {"id", "columns", "input", "model", "adapters", "settings"}
_WAYS_OUT = "Choose another output, or pass --overwrite to replace it."
_NOT_WRITTEN = (".xlsx", ".xls", ".ods", ".gz", ".zip", ".zst", ".xz", ".bz2", ".arrow", ".feather")


class Store:
    """Enter it to hold the output. Then `resume`, `begin`, fill the journal, and `finish`."""

    def __init__(self, name: str | None, source: Source) -> None:
        given = local_path("output", name)
        self.path, self._source = given.resolve(), source
        self.format: Format = SUFFIXES.get(given.suffix.lower(), "jsonl")
        self._check_path(given)
        if self.format == "parquet":
            from corellm.batch._job import parquet

            self._parquet = parquet
        self._folder = self.path.with_name(self.path.name + ".job")
        self._record_path, self._index_path = self._folder / "job.json", self._folder / "index"
        self._results_path = self._folder / "results" if self.format == "parquet" else self.path
        self._record: dict[str, Any] = {}
        self._encode: Callable[[Mapping[str, Any]], bytes] = json_line
        self._redone: list[Status] = []
        self.journal: Journal | None = None

    def _check_path(self, given: Path) -> None:
        if given.suffix.lower() in _NOT_WRITTEN:
            raise ValueError(f"The output must be .jsonl, .csv, .tsv or .parquet, got {given}.")
        if self._source.has_requests and self.format != "jsonl":
            raise ValueError(f"OpenAI batch lines need a .jsonl output, got {given}.")
        if given.exists() and not given.is_file():
            raise ValueError(f"The output {given} is not a regular file.")
        if given.exists() and given.samefile(self._source.path):
            raise ValueError(f"The output {given} is the input. Choose another output.")

    def __enter__(self) -> Self:
        self._folder.mkdir(parents=True, exist_ok=True)
        lock = self._folder / "lock"
        if not (lock.exists() or self._record_path.exists()) and any(self._folder.iterdir()):
            raise ValueError(f"{self._folder} exists, and is not a job's. Choose another output.")
        self._lock = os.open(lock, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.fstat(self._lock).st_nlink == 0:  # its last holder removed the folder just now
                raise BlockingIOError
        except BlockingIOError:
            os.close(self._lock)
            raise ValueError(f"Another job is writing {self.path}. Let it end first.") from None
        return self

    def __exit__(self, *_: object) -> None:
        if self.journal is not None:
            self.journal.close()
        with suppress(OSError):
            if os.listdir(self._folder) == ["lock"]:  # the job never began
                (self._folder / "lock").unlink()
                self._folder.rmdir()
        os.close(self._lock)

    def resume(self, identity: Mapping[str, Any], retry_failed: bool) -> int:
        """Count the rows that an earlier run has settled. Raise if the output is anything else."""
        if not (self._record_path.exists() and _has_content(self._results_path)):
            if _has_content(self.path):
                raise ValueError(f"{self.path} exists, and no job has a record of it. {_WAYS_OUT}")
            return 0
        self._record = self._read_record()
        if found := differences(self._record, identity):
            raise ValueError(
                f"Cannot resume {self.path}: {'; '.join(found)}. Run it as it was begun, "
                "choose another output, or pass --overwrite to start afresh."
            )
        exported = self.format == "parquet" and _has_content(self.path)
        try:
            if exported and not self._parquet.is_marked(self.path, self._record["id"]):
                raise Changed
            self.journal = Journal(self._results_path, self._index_path)
            self.journal.recover(self._source.total)
        except Changed:
            raise ValueError(
                f"{self.path} was changed after its job wrote it. {_WAYS_OUT}"
            ) from None
        statuses = [Status.DROPPED, Status.FAILED] if retry_failed else [Status.DROPPED]
        self._redone = [status for status in statuses if self.journal.counts[status]]
        return self.journal.done - sum(self.journal.counts[status] for status in self._redone)

    def _read_record(self) -> dict[str, Any]:
        try:
            record = json.loads(self._record_path.read_bytes())
            version = record["version"]
        except (ValueError, KeyError, TypeError):
            record, version = {}, VERSION
        if version != VERSION:
            raise ValueError(
                f"{self._folder} has format version {version}, and this corellm reads {VERSION}. "
                "Resume it with the release that began it."
            )
        if _KEYS - record.keys():
            raise ValueError(
                f"{self._record_path} is damaged, so the job cannot resume. {_WAYS_OUT}"
            )
        return record

    def begin(self, identity: Mapping[str, Any], added: Mapping[str, str], fresh: bool) -> Journal:
        """`added` gives the kind of each column that a table gains. `fresh` may replace a file."""
        if self.journal is None:
            if not fresh and _has_content(self.path):  # it appeared while the model loaded
                raise ValueError(f"{self.path} exists, and no job has a record of it. {_WAYS_OUT}")
            leftovers = [self._folder / "sorted.index", self._index_path, self._record_path]
            for path in [self.path, self._results_path, *leftovers]:
                if _has_content(path):
                    path.unlink()
            self._record = {"version": VERSION, "id": random_uuid(), "columns": self._name(added)}
        self._record |= identity
        record = json.dumps(self._record, indent=2) + "\n"
        self._replace(self._record_path, lambda path: path.write_text(record))
        journal = self.journal = self.journal or Journal(self._results_path, self._index_path)
        if self._redone:  # only now, so that a model which fails to load leaves the output whole
            if self.format == "parquet":
                self.path.unlink(missing_ok=True)
            journal.sort(without=self._redone)
        if self.format in ("csv", "tsv"):
            own = self._source.columns
            verbatim = own if self._source.format in ("csv", "tsv") else ()
            sheet = Sheet(self.format, [*own, *self._added()], verbatim)
            self._encode = sheet.line
            if not journal.has(0):
                journal.add(0, sheet.header())
        return journal

    def _name(self, added: Mapping[str, str]) -> list[dict[str, str]]:
        """The input may be another job's output, and its columns are kept."""
        taken, suffix, count = {name.casefold() for name in self._source.columns}, "", 1
        while any(name + suffix in taken for name in added):
            count += 1
            suffix = f"_{count}"
        return [{"field": f, "name": f + suffix, "kind": kind} for f, kind in added.items()]

    def _added(self) -> dict[str, str]:
        return {column["name"]: column["kind"] for column in self._record["columns"]}

    def encode(self, values: Mapping[str, Any], result: Mapping[str, Any]) -> bytes:
        """One row of the output, from the input's `values` and their result."""
        if self._source.has_requests:
            return json_line(result)
        added = {column["name"]: result.get(column["field"]) for column in self._record["columns"]}
        return self._encode(added if self.format == "parquet" else {**values, **added})

    def finish(self) -> Journal:
        """Give the output its final form, once every row is in."""
        journal = self.journal
        assert journal is not None
        if self.format != "parquet":
            journal.sort()
        elif not _has_content(self.path):
            journal.sync()
            self._replace(self.path, lambda path: self._export(path, journal))
        return journal

    def _export(self, path: Path, journal: Journal) -> None:
        source, results, mark = self._source, map(json.loads, journal), self._record["id"]
        source.check_unchanged()
        self._parquet.export(path, source.reader, source.columns, self._added(), results, mark)
        source.check_unchanged()

    def _replace(self, path: Path, write: Callable[[Path], object]) -> None:
        """Have `path` appear whole, or not at all."""
        draft = self._folder / "draft"
        try:
            write(draft)
            sync(draft)
            draft.replace(path)
            sync(path.parent)
        finally:
            draft.unlink(missing_ok=True)


def _has_content(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0
