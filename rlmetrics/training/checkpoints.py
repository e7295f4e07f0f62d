"""Save checkpoints so that a crash never damages the last good one."""

from __future__ import annotations

import contextlib
import glob
import os
import re
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, SupportsInt

from rlmetrics._base.checks import check_callable, describe, whole_number
from rlmetrics._engine import states
from rlmetrics._engine.lock import Lock
from rlmetrics.comm.protocol import Communicator, check_travels, resolve
from rlmetrics.sinks import _files as files
from rlmetrics.training._process import warn_if_one_of_several

_DIGITS = 12


class _Checkpoint(NamedTuple):
    step: int
    path: Path


class Checkpoints:
    """Names, saves and rotates checkpoints, so that a crash never damages the last good one.

    A checkpoint is a file or a folder, `<name>-<step in 12 digits><suffix>`. Only rank 0 writes.
    No call communicates, and the only state is the folder.

    Args:
        folder: A local folder, which all ranks must be able to see. The first `save` makes it.
            Other files in it are left alone.
        write: `write(path)` must make exactly that one file or folder, and finish before it
            returns. The path is a temporary one, with the checkpoint's name.
        keep: How many checkpoints to keep. None keeps all, and 0 saves nothing.
        name: The start of each checkpoint's name.
        suffix: The end of each name. Give the extension if `write` would add one, such as ".npz".
        comm: The ranks of the run. None means this process alone, and warns under a launcher of
            several processes, where each would write.

    >>> import os, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     checkpoints = Checkpoints(folder, lambda path: path.write_text("weights"), keep=2)
    ...     paths = [checkpoints.save(step) for step in (100, 200, 300)]
    ...     sorted(os.listdir(folder))
    ['model-000000000200', 'model-000000000300']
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
        _check_part_of_name("name", name)
        _check_part_of_name("suffix", suffix)
        self._folder = files.as_path("folder", folder)
        self._write = write
        self._keep = None if keep is None else whole_number("keep", keep, minimum=0)
        self._name = name
        self._suffix = suffix
        self._comm = resolve(comm)
        self._lock = Lock("Checkpoints")
        self._warned = False  # About a checkpoint of a later step.
        if comm is None:
            warn_if_one_of_several("Checkpoints")

    def save(self, step: SupportsInt) -> Path | None:
        """On rank 0, write a checkpoint, put it on the disk, and only then give it its name.

        Then remove the checkpoints of earlier steps beyond the newest `keep`. One that cannot be
        removed, as on Windows while it is open, is left for a later `save`.

        A checkpoint of a later step is never touched, so a restart from step 0 leaves the trained
        model in place. That warns once, because `latest` would resume the other run.

        Args:
            step: A whole number from 0. A checkpoint of the same step is replaced.

        Returns:
            The checkpoint's path, or None on other ranks and with `keep=0`.

        Raises:
            ValueError: If `write` made anything other than the path that it was given.
            RuntimeError: If the call comes from inside `write`, or if it comes from a sink or a
                signal handler and another thread's `save` keeps it waiting for 2 seconds.

        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     checkpoints = Checkpoints(folder, lambda path: path.write_text("1"), suffix=".txt")
        ...     path = checkpoints.save(100)
        ...     path.name, path.read_text()
        ('model-000000000100.txt', '1')
        """
        step = whole_number("step", step, minimum=0)
        if self._comm.rank != 0 or self._keep == 0:
            return None
        path = self._folder / f"{self._name}-{step:0{_DIGITS}d}{self._suffix}"
        later = self._lock.run(lambda: self._save(step, path))
        if later and not self._warned:
            self._warned = True
            warnings.warn(
                f"Step {step} was saved, but latest() will return {later[-1]}, of a later step. "
                f"If that run is abandoned, call Checkpoints.rewind({step}).",
                stacklevel=2,
            )
        return path

    def _save(self, step: int, path: Path) -> list[Path]:
        """Return the checkpoints of later steps, in order."""
        self._folder.mkdir(parents=True, exist_ok=True)
        with _skipped_if_open():
            self._tidy()
        with self._scratch() as scratch:
            written = scratch / path.name
            self._write(written)
            _check_written(written)
            files.sync(written)
            self._put_in_place(written, path)
        found = self._find(self._folder)
        self._prune([each.path for each in found if each.step <= step])
        return [each.path for each in found if each.step > step]

    def _put_in_place(self, written: Path, path: Path) -> None:
        if path.exists() and (path.is_dir() or written.is_dir()):
            self._replaced_folder.mkdir(exist_ok=True)
            files.move(path, self._replaced_folder / path.name)
        files.move(written, path)
        with _skipped_if_open():
            self._clear_replaced()

    def _prune(self, oldest_first: list[Path]) -> None:
        if self._keep is None:
            return
        for path in oldest_first[: -self._keep]:
            with _skipped_if_open(), contextlib.suppress(FileNotFoundError):
                self._remove(path)

    def rewind(self, step: SupportsInt) -> None:
        """On rank 0, set aside the checkpoints after `step`. Other ranks do not wait for it.

        Call it after loading an older checkpoint, to abandon the run that went on from there. Each
        later checkpoint gets `.dropped` after its name, and a number if that name is taken.

        Args:
            step: The last step to keep. -1 keeps none.

        >>> import os, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     checkpoints = Checkpoints(folder, lambda path: path.write_text("weights"), keep=2)
        ...     paths = [checkpoints.save(step) for step in (100, 200)]
        ...     checkpoints.rewind(100)
        ...     sorted(os.listdir(folder))
        ['model-000000000100', 'model-000000000200.dropped']
        """
        step = whole_number("step", step)
        if self._comm.rank == 0 and self.latest() is not None:
            self._lock.run(lambda: self._rewind(step))

    def _rewind(self, step: int) -> None:
        self._tidy()
        for checkpoint in self._find(self._folder):
            if checkpoint.step > step:
                files.move(checkpoint.path, _free_dropped_path(checkpoint.path))

    def latest(self) -> Path | None:
        """Look in the folder for the checkpoint to resume from. It is never a half-written one.

        Use this path, and do not build your own. If the run was killed while a folder replaced
        another of the same step, the checkpoint lies in a hidden folder until the next `save`.

        Returns:
            On any rank, the path of the checkpoint with the greatest step, or None with none.

        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     checkpoints = Checkpoints(folder, lambda path: path.write_text("weights"), keep=2)
        ...     before = checkpoints.latest()
        ...     paths = [checkpoints.save(step) for step in (100, 200)]
        ...     before, checkpoints.latest().name
        (None, 'model-000000000200')
        """
        # In this order, a checkpoint gives way to the one that has replaced it.
        found = self._find(self._replaced_folder) + self._find(self._folder)
        paths = {checkpoint.step: checkpoint.path for checkpoint in found}
        if not paths:
            return None
        return paths[max(paths)]

    def _find(self, folder: Path) -> list[_Checkpoint]:
        """The checkpoints in `folder`, in order of step."""
        pattern = re.compile(f"{re.escape(self._name)}-([0-9]+){re.escape(self._suffix)}")
        try:
            paths = list(folder.iterdir())
        except FileNotFoundError:
            return []
        found = []
        for path in paths:
            match = pattern.fullmatch(path.name)
            if match is None or len(match[1]) < _DIGITS:
                continue
            if path.exists():  # A link may lead nowhere.
                found.append(_Checkpoint(int(match[1]), path))
        return sorted(found)

    @property
    def _replaced_folder(self) -> Path:
        """A folder cannot be renamed over another, so the older one waits here for a moment."""
        return self._folder / f".{self._name}{self._suffix}.replaced"

    @property
    def _scratch_prefix(self) -> str:
        return f".{self._name}{self._suffix}.partial-"

    @contextlib.contextmanager
    def _scratch(self) -> Iterator[Path]:
        """A new folder, so that no other process's half-written file can be taken for this one."""
        scratch = Path(tempfile.mkdtemp(prefix=self._scratch_prefix, dir=self._folder))
        try:
            yield scratch
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def _remove(self, path: Path) -> None:
        """Rename first, so that no one sees half of a folder."""
        with self._scratch() as scratch:
            os.replace(path, scratch / path.name)

    def _tidy(self) -> None:
        """Clear away what an earlier save left, if it was killed or a file was still open."""
        for scratch in self._folder.glob(f"{glob.escape(self._scratch_prefix)}*"):
            shutil.rmtree(scratch, ignore_errors=True)
        self._clear_replaced()

    def _clear_replaced(self) -> None:
        """Remove a checkpoint that was replaced, or put it back if its successor never came."""
        for checkpoint in self._find(self._replaced_folder):
            successor = self._folder / checkpoint.path.name
            if not successor.exists():
                files.move(checkpoint.path, successor)
        if self._replaced_folder.exists():
            self._remove(self._replaced_folder)

    def _attributes_to_copy(self) -> dict[str, Any]:
        return vars(self) | {"_folder": str(self._folder), "_lock": None}

    def __getstate__(self) -> dict[str, Any]:
        check_travels(self._comm)
        return self._attributes_to_copy()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._folder = Path(state["_folder"])
        self._lock = Lock("Checkpoints")

    def __deepcopy__(self, memo: dict[int, Any]) -> Checkpoints:
        memo[id(self._comm)] = self._comm  # The copy shares it.
        return states.deep_copy(self, self._attributes_to_copy(), memo)


def _skipped_if_open() -> contextlib.suppress:
    """Skip clean-up that a later save will do. Windows cannot move a checkpoint that is open."""
    return contextlib.suppress(PermissionError)


def _check_part_of_name(argument: str, part: object) -> None:
    if not isinstance(part, str):
        raise TypeError(f"{argument} must be a string, got {describe(part)}.")
    if "/" in part or os.sep in part:
        raise ValueError(f"{argument} must be part of a file name, got {part!r}.")


def _check_written(path: Path) -> None:
    """Raise unless `path` exists, and is all that there is in its folder."""
    made = sorted(os.listdir(path.parent))
    if made != [path.name] or not path.exists():
        raise ValueError(
            f"write must make one file or folder at the path that it is given, {path.name!r}, "
            f"but it made {made}. If it adds an extension, pass that as suffix. If it works in "
            "the background, wait for it."
        )


def _free_dropped_path(path: Path) -> Path:
    dropped = path.with_name(f"{path.name}.dropped")
    number = 0
    while os.path.lexists(dropped):
        number += 1
        dropped = path.with_name(f"{path.name}.dropped.{number}")
    return dropped
