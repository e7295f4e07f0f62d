"""Save checkpoints so that a crash never damages the last good one."""

import contextlib
import glob
import os
import re
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from rlmetrics._base.checks import check_callable, describe, whole_number
from rlmetrics._base.files import as_path, move_into_place
from rlmetrics.comm.protocol import Communicator, resolve
from rlmetrics.training._process import warn_if_one_of_several

_DIGITS = 12


class Checkpoints:
    """Files `<name>-<step><suffix>` in `folder`, each made by `write(path)` on rank 0.

    `keep=None` keeps all, and `keep=0` saves nothing. It does not communicate, and its only state
    is the folder.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        write: Callable[[Path], object],
        *,
        keep: int | None = 1,
        name: str = "model",
        suffix: str = "",
        comm: Communicator | None = None,
    ) -> None:
        check_callable("write", write)
        for argument, part in (("name", name), ("suffix", suffix)):
            if not isinstance(part, str):
                raise TypeError(f"{argument} must be a string, got {describe(part)}.")
            if "/" in part or os.sep in part:
                raise ValueError(f"{argument} must be part of a file name, got {part!r}.")
        self._folder = as_path("folder", folder)
        self._write = write
        self._keep = None if keep is None else whole_number("keep", keep, minimum=0)
        self._name, self._suffix = name, suffix
        self._comm = resolve(comm)
        self._lock = threading.Lock()
        if comm is None:
            warn_if_one_of_several("Checkpoints")

    def save(self, step: float) -> Path | None:
        """Save, and remove files of earlier steps beyond the newest `keep`.

        Returns the new file, or None on other ranks and with `keep=0`.
        """
        step = whole_number("step", step, minimum=0)
        if self._comm.rank != 0 or self._keep == 0:
            return None
        path = self._folder / f"{self._name}-{step:0{_DIGITS}d}{self._suffix}"
        with self._lock, self._scratch() as scratch:
            self._write(scratch / path.name)
            made = sorted(os.listdir(scratch))
            if made != [path.name] or not (scratch / path.name).is_file():
                raise ValueError(
                    f"write must make one file at the path that it is given, {path.name!r}, but it "
                    f"made {made}. If it adds an extension, pass that as suffix."
                )
            move_into_place(scratch / path.name, path)
        if self._keep is not None:
            up_to_now = [file for other, file in self._files() if other <= step]
            for file in up_to_now[: -self._keep]:
                file.unlink(missing_ok=True)
        return path

    @contextlib.contextmanager
    def _scratch(self) -> Iterator[Path]:
        """A new folder, so that no other process's half-written file can be taken for this one."""
        prefix = f".{self._name}{self._suffix}.partial-"
        self._folder.mkdir(parents=True, exist_ok=True)
        for left_by_a_kill in self._folder.glob(f"{glob.escape(prefix)}*"):
            shutil.rmtree(left_by_a_kill, ignore_errors=True)
        scratch = Path(tempfile.mkdtemp(prefix=prefix, dir=self._folder))
        try:
            yield scratch
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def latest(self) -> Path | None:
        """Return the file with the greatest step, or None."""
        files = self._files()
        return files[-1][1] if files else None

    def _files(self) -> list[tuple[int, Path]]:
        own = re.compile(rf"{re.escape(self._name)}-([0-9]{{{_DIGITS},}}){re.escape(self._suffix)}")
        try:
            files = list(self._folder.iterdir())
        except FileNotFoundError:
            return []
        return sorted((int(m[1]), f) for f in files if (m := own.fullmatch(f.name)) and f.is_file())
