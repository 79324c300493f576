"""A settings file's bytes as text, and back in the same encoding."""

import gzip
import json
import zlib
from pathlib import Path
from typing import NamedTuple

from opparity._core.errors import UsageError

MOST_BYTES = 4 * 2**20


class Text(NamedTuple):
    content: str = ""
    """With the line ends that the file has."""
    encoding: str = "utf-8"
    compressed: bool = False

    @property
    def plain(self) -> str:
        return self.content.replace("\r\n", "\n").replace("\r", "\n")


def read(path: Path) -> Text:
    try:
        with path.open("rb") as file:
            compressed = file.peek(2).startswith(b"\x1f\x8b")
            data = (gzip.GzipFile(fileobj=file) if compressed else file).read(MOST_BYTES + 1)
        if len(data) > MOST_BYTES:
            raise UsageError(f"It is larger than {MOST_BYTES >> 20} MiB, the limit for a settings file.")
        encoding = json.detect_encoding(data)
        return Text(data.decode(encoding), encoding, compressed)
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise UsageError("It is a damaged gzip file.") from None
    except OSError as error:
        raise UsageError(f"It cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise UsageError(f"Line {line} is not valid {error.encoding.upper()}. Save the file as UTF-8.") from None
