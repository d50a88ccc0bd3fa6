"""A body of any size that takes little memory."""

import io
import tempfile
import weakref
from collections.abc import Iterator
from typing import IO

IN_MEMORY = 1 << 20
CHUNK = 1 << 16


class Spool:
    """Holds a small body's chunks as they came, uncopied, and a large one in a nameless file."""

    __slots__ = ("__weakref__", "_chunks", "_file", "size")

    def __init__(self, whole: bytes = b"") -> None:
        self._chunks: list[bytes] = [whole] if whole else []
        self._file: IO[bytes] | None = None
        self.size = len(whole)

    def write(self, chunk: bytes) -> None:
        self.size += len(chunk)
        self._chunks.append(chunk)
        if self.size > IN_MEMORY:
            if not self._file:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115 - see close()
                weakref.finalize(self, self._file.close)
            self._file.seek(0, io.SEEK_END)
            self._file.writelines(self._chunks)
            self._chunks.clear()

    def reader(self) -> IO[bytes]:
        """The body as a file, for one reader at a time."""
        if not self._file:
            return io.BytesIO(b"".join(self._chunks))
        self._file.seek(0)
        return self._file

    def whole(self) -> bytes:
        return self.reader().read() if self._file else b"".join(self._chunks)

    def chunk_at(self, start: int) -> tuple[bytes, int | None]:
        """A chunk, and where the next one starts, if there is one."""
        if not self._file:
            return b"".join(self._chunks), None
        self._file.seek(start)
        return self._file.read(CHUNK), start + CHUNK if start + CHUNK < self.size else None

    def chunks(self) -> Iterator[tuple[bytes, bool]]:
        """Each chunk, and whether more follow. An empty body is one empty chunk."""
        start: int | None = 0
        while start is not None:
            chunk, start = self.chunk_at(start)
            yield chunk, start is not None

    def close(self) -> None:
        if self._file:
            self._file.close()
