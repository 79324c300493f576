"""A settings file's bytes as text, and back in the same encoding."""

import codecs
import gzip
import io
import zlib
from dataclasses import dataclass
from pathlib import Path

from opparity._core.errors import UsageError

MOST_BYTES = 4 * 2**20
# UTF-32's marks come first, since one of them starts with UTF-16's.
_MARKS = {codecs.BOM_UTF32_LE: "utf-32-le", codecs.BOM_UTF32_BE: "utf-32-be", codecs.BOM_UTF8: "utf-8"}
_MARKS |= {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}


@dataclass(frozen=True)
class Text:
    content: str = ""
    """With the line ends that the file has."""
    mark: bytes = b""
    compressed: bool = False

    @property
    def plain(self) -> str:
        return self.content.replace("\r\n", "\n").replace("\r", "\n")

    @property
    def line_end(self) -> str:
        return next((end for end in ("\r\n", "\r") if end in self.content), "\n")

    def encoded(self) -> bytes:
        data = self.mark + self.content.encode(_MARKS.get(self.mark, "utf-8"))
        return gzip.compress(data) if self.compressed else data


def read(path: Path) -> Text:
    try:
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
        if compressed := data.startswith(b"\x1f\x8b"):
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MOST_BYTES + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise UsageError("It is a damaged gzip file.") from None
    except OSError as error:
        raise UsageError(f"It cannot be read: {error.strerror}.") from None
    if len(data) > MOST_BYTES:
        raise UsageError(f"It is larger than {MOST_BYTES >> 20} MiB, the limit for a settings file.")
    mark = next((mark for mark in _MARKS if data.startswith(mark)), b"")
    encoding, body = _MARKS.get(mark, "utf-8"), data[len(mark) :]
    try:
        content = body.decode(encoding)
    except UnicodeDecodeError as error:
        line = body[: error.start].count(b"\n") + 1
        raise UsageError(f"Line {line} is not valid {encoding.upper()}. Save the file as UTF-8.") from None
    if "\0" in content:
        raise UsageError("It holds NUL bytes, as binary and UTF-16 files do. Save it as UTF-8.")
    return Text(content, mark, compressed)
