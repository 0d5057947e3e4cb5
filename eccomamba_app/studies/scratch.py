"""Room for files on their way in or out, which does not outlive its process for long."""

import atexit
import errno
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from eccomamba_app.errors import DiskFullError


class Scratch:
    """A folder of this process's own. Starting one removes those of processes that were killed."""

    def __init__(self, root: Path) -> None:
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(root / "sweep.lock"):
            for other in root.glob("process-*"):
                with suppress(Timeout, OSError):
                    with FileLock(other / "owner.lock", timeout=0):
                        pass
                    shutil.rmtree(other)
            self.path = Path(tempfile.mkdtemp(prefix="process-", dir=root))
            self._owner = FileLock(self.path / "owner.lock", thread_local=False)
            self._owner.acquire()
        atexit.register(self.close)

    @contextmanager
    def folder(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self.path, ignore_cleanup_errors=True) as folder:
            yield Path(folder)

    @contextmanager
    def volume(self, suffix: str, write: Callable[[Path], None]) -> Iterator[Path]:
        """The file that `write` makes."""
        with self.folder() as folder:
            path = folder / f"volume{suffix}"
            try:
                write(path)
            except OSError as error:
                if error.errno not in (None, errno.ENOSPC):  # ITK gives no reason
                    raise
                raise DiskFullError from error
            yield path

    def close(self) -> None:
        self._owner.release()
        shutil.rmtree(self.path, ignore_errors=True)
