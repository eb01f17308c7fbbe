"""A file that gives the bytes it had when it was opened, or an error."""

import io
import os
import time
from pathlib import Path
from typing import Any

from mxjax._src.sources.errors import SourceError

TICK = 0.012  # Seconds. The clock that stamps files may advance only 100 times a second.


class PinnedFile(io.RawIOBase):
    """Opens its file anew for each read, so a checkpoint may have any number of shards."""

    def __init__(self, path: Path, status: os.stat_result | None = None) -> None:
        self.path, self._position, self._status = path.absolute(), 0, status or path.stat()
        self.size, changed = self._status.st_size, self._status.st_ctime_ns
        # A second write within one tick would leave the same stamp, so let that tick pass.
        tick = TICK if changed % 10**9 else 2  # Some file systems keep only even seconds.
        if -tick < (age := (time.time_ns() - changed) / 1e9) < tick:
            time.sleep(tick - age)

    def reopened(self) -> PinnedFile:
        """The same bytes, from the start."""
        return PinnedFile(self.path, self._status)

    def check(self, status: os.stat_result) -> None:
        """Raises unless `status` is that of the same file, untouched."""
        fields = ("st_ino", "st_size", "st_mtime_ns", "st_ctime_ns")
        if any(getattr(status, field) != getattr(self._status, field) for field in fields):
            raise SourceError(f"{str(self.path)!r} has changed since it was opened. Load it again.")

    def read_at(self, offset: int, buffer: Any) -> int:
        """Fills a buffer, as far as the file goes, and returns the number of bytes read."""
        try:
            with self.path.open("rb") as file:
                file.seek(offset)
                count = file.readinto(buffer)
                self.check(os.fstat(file.fileno()))  # Afterwards, to see a write during the read.
        except FileNotFoundError as error:
            raise SourceError(
                f"{str(self.path)!r} has gone since it was opened. Load the checkpoint again."
            ) from error
        return count

    def readinto(self, buffer: Any) -> int:
        count = self.read_at(self._position, buffer)
        self._position += count
        return count

    def read(self, size: int = -1) -> bytes:
        """Never asks for more memory than the file holds, whatever a damaged header says."""
        left = max(self.size - self._position, 0)
        return super().read(left if size < 0 else min(size, left))

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self.size)[whence], 0)
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True
