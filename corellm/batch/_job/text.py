"""Text files, as any system saves them."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # ahead of UTF-16's mark, which begins it
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_BAD_BYTE = re.compile("[\udc80-\udcff]")
_ADVICE = "Save it as UTF-8, or name its encoding, as in --encoding cp1252."


class Text:
    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self.path = path
        with path.open("rb") as file:
            self.encoding = _detect(file.read(4096), encoding)

    def lines(self) -> Iterator[str]:
        """Every kind of line end becomes \\n. `damage` finds the bytes that did not decode."""
        try:
            with self.path.open(encoding=self.encoding, errors="surrogateescape") as file:
                for line in file:
                    yield line.removeprefix("\ufeff")  # files that were joined have several marks
        except UnicodeError as error:
            raise ValueError(f"{self.path} is not valid {self.encoding}: {error}.") from None

    def damage(self, text: str) -> str | None:
        if text.isascii() or not (found := _BAD_BYTE.search(text)):
            return None
        return f"The byte {ord(found[0]) - 0xDC00:#x} is not valid {self.encoding}. {_ADVICE}"

    def check_encoding(self) -> None:
        """Raise if the file is in another encoding, rather than damaged here and there."""
        balance, first = 0, None
        for number, line in enumerate(self.lines(), 1):
            if problem := self.damage(line):
                first = first or f"{self.path}, line {number}: {problem}"
            balance += -1 if problem else not line.isascii()
        if balance < 0:
            raise ValueError(first)


def read_text(flag: str, path: str) -> str:
    """A small file that an option names."""
    try:
        text = Text(Path(path).expanduser())
        content = "".join(text.lines())
    except OSError as error:
        raise ValueError(f"Cannot read {flag} {path}: {error.strerror}.") from None
    if text.damage(content):
        raise ValueError(f"{flag} {path} must be saved as UTF-8.")
    return content


def _detect(start: bytes, given: str | None) -> str:
    try:
        "".encode(given or "utf-8")
    except LookupError:
        raise ValueError(f"Unknown --encoding {given!r}. An example is cp1252.") from None
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            if given and not codecs.lookup(given).name.startswith(encoding):
                raise ValueError(f"--encoding is {given}, but the input is marked as {encoding}.")
            return encoding
    if given:
        return given
    # Without a mark, UTF-16 shows in the zero half of each ASCII character.
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) > max(len(start) // 16, 4 * min(even, odd)):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"
