"""Save checkpoints so that a crash never damages the last good one."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, SupportsInt

from rlmetrics._base.checks import check_callable, describe, whole_number
from rlmetrics._engine import states
from rlmetrics._engine.lock import Lock
from rlmetrics.comm.protocol import Communicator, check_travels, refuse_under_launcher, resolve
from rlmetrics.sinks._files import as_path, free_dropped_path, move, sync

# For clean-up that a later save will do. Windows cannot move a checkpoint that is open.
_SKIPPED_IF_OPEN = contextlib.suppress(PermissionError)


class Checkpoints:
    """Names, saves and rotates checkpoints, so that a crash never damages the last good one.

    A checkpoint is a file or a folder, `<name>-<step in 12 digits><suffix>`. Only rank 0 writes.
    No call communicates.

    Args:
        folder: A local folder, which all ranks must be able to see. The first `save` makes it.
            Other files in it are left alone.
        write: `write(path)` must make exactly that one file or folder, and finish before it
            returns. The path is a temporary one, with the checkpoint's name.
        keep: How many checkpoints to keep. None keeps all, and 0 saves nothing.
        name: The start of each checkpoint's name.
        suffix: The end of each name. Give the extension if `write` would add one, such as ".npz".
        comm: The ranks of the run. None means this process alone, and is refused under a launcher
            of several processes, where each would write.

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
        self._folder = as_path("folder", folder)
        self._write = write
        self._keep = None if keep is None else whole_number("keep", keep, minimum=0)
        self._name = name
        self._suffix = suffix
        self._comm = resolve(comm)
        if comm is None:
            refuse_under_launcher("Checkpoints")
        self._set_up()

    def _set_up(self) -> None:
        """Make what a copy does not share."""
        # It guards the renames, and not `write`, which may wait for a Logger or a Metrics.
        self._lock = Lock("Checkpoints")
        self._scratch_id = os.urandom(4).hex()  # It tells our scratch folders from a killed run's.
        # By `_identity`: the checkpoints that this object wrote, and those of a run that it left.
        self._written: set[tuple[int, int]] = set()
        self._abandoned: set[tuple[int, int]] = set()

    def save(self, step: SupportsInt) -> Path | None:
        """On rank 0, write a checkpoint, put it on the disk, and only then give it its name.

        Then set aside the checkpoints of later steps, as `rewind` does, so that `latest` returns
        this one. Last, remove those of earlier steps beyond the newest `keep`. One that cannot be
        removed, as on Windows while it is open, is left for a later `save`.

        A later step that this object did not write shows that the folder has another run. That
        run's earlier checkpoints are then set aside in their turn, and not removed.

        Args:
            step: A whole number from 0. A checkpoint of the same step is replaced if this object
                wrote it, and is otherwise set aside.

        Returns:
            The checkpoint's path, or None on other ranks and with `keep=0`.

        Raises:
            ValueError: If `write` made anything other than the path that it was given.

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
        path = self._folder / f"{self._name}-{step:012d}{self._suffix}"
        self._folder.mkdir(parents=True, exist_ok=True)
        with self._lock.not_nested(), _SKIPPED_IF_OPEN:
            self._tidy()
        # What another thread saves from here on belongs to this run, whatever its step.
        before = self._find(self._folder)
        with self._scratch() as scratch:
            written = Path(scratch, path.name)
            self._write(written)
            _check_and_sync(written)
            with self._lock:
                self._note_other_run(step)
                self._put_in_place(written, path)
                self._set_aside_after(step, before)
                self._prune(step)
        return path

    def _put_in_place(self, written: Path, path: Path) -> None:
        """Give a checkpoint its name, which an older one may have.

        A folder cannot be renamed over another, nor may another run's file be lost. So the older
        one waits in a hidden folder for a moment, where `latest` still finds it.
        """
        is_own = path.exists() and _identity(path) in self._written
        replaced = self._hidden("replaced") / path.name
        if path.exists() and not (is_own and path.is_file() and written.is_file()):
            replaced.parent.mkdir(exist_ok=True)
            move(path, replaced)
        move(written, path)
        self._written.add(_identity(path))
        with _SKIPPED_IF_OPEN:
            if is_own and replaced.exists():
                self._remove(replaced)
            self._clear_replaced()

    def _set_aside_after(self, step: int, checkpoints: dict[Path, int]) -> None:
        """The greatest step goes last, so that a kill leaves no middle one as the latest."""
        for path, other_step in checkpoints.items():
            if other_step > step and path.exists():
                move(path, free_dropped_path(path))

    def _note_other_run(self, step: int) -> None:
        """Earlier steps alone may be those of the run that this one resumes, but no later one."""
        steps = {_identity(path): found for path, found in self._find(self._folder).items()}
        others = steps.keys() - self._written
        if any(steps[other] > step for other in others):
            self._abandoned |= others

    def _prune(self, step: int) -> None:
        if self._keep is None:
            return
        found = self._find(self._folder)
        oldest_first = [path for path in found if found[path] <= step]
        for path in oldest_first[: -self._keep]:
            with _SKIPPED_IF_OPEN:
                if _identity(path) in self._abandoned:
                    move(path, free_dropped_path(path))
                else:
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
        if self._comm.rank == 0:
            with self._lock.not_nested():
                self._clear_replaced()
                self._set_aside_after(step, self._find(self._folder))

    def latest(self) -> Path | None:
        """Look in the folder for the checkpoint to resume from. It is never a half-written one.

        Use this path, and do not build your own. If the run was killed while one replaced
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
        found = self._find(self._hidden("replaced")) | self._find(self._folder)
        return max(reversed(found), key=found.__getitem__, default=None)

    def _find(self, folder: Path) -> dict[Path, int]:
        """Return the checkpoints in `folder` with their steps, in order of step."""
        pattern = re.compile(f"{re.escape(self._name)}-([0-9]{{12,}}){re.escape(self._suffix)}")
        found = []
        with contextlib.suppress(FileNotFoundError):
            for path in folder.iterdir():
                match = pattern.fullmatch(path.name)
                if match and path.exists():  # A link may lead nowhere.
                    found.append((int(match[1]), path))
        return {path: step for step, path in sorted(found)}

    def _hidden(self, end: str) -> Path:
        return self._folder / f".{self._name}{self._suffix}.{end}"

    def _scratch(self) -> tempfile.TemporaryDirectory[str]:
        """A new folder, so that no other process's half-written file can be taken for this one."""
        prefix = self._hidden(f"partial-{self._scratch_id}").name
        return tempfile.TemporaryDirectory("", prefix, self._folder, ignore_cleanup_errors=True)

    def _remove(self, path: Path) -> None:
        """Rename first, so that no one sees half of a folder."""
        with self._scratch() as scratch:
            os.replace(path, Path(scratch, path.name))

    def _tidy(self) -> None:
        """Clear away what a save left when its run was killed."""
        prefix = self._hidden("partial-").name
        for path in self._folder.iterdir():
            if path.name.startswith(prefix) and self._scratch_id not in path.name:
                shutil.rmtree(path, ignore_errors=True)
        self._clear_replaced()

    def _clear_replaced(self) -> None:
        """Set aside a checkpoint that was replaced, or put it back if its successor never came."""
        for path in self._find(self._hidden("replaced")):
            place = self._folder / path.name
            move(path, free_dropped_path(place) if place.exists() else place)
        with contextlib.suppress(OSError):
            self._hidden("replaced").rmdir()

    def _attributes_to_copy(self) -> dict[str, Any]:
        return vars(self) | {"_folder": str(self._folder), "_lock": None}

    def __getstate__(self) -> dict[str, Any]:
        check_travels(self._comm)
        return self._attributes_to_copy()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._folder = Path(state["_folder"])
        self._set_up()

    def __deepcopy__(self, memo: dict[int, Any]) -> Checkpoints:
        memo[id(self._comm)] = self._comm  # The copy shares it.
        return states.deep_copy(self, self._attributes_to_copy(), memo)


def _check_part_of_name(argument: str, part: object) -> None:
    if not isinstance(part, str):
        raise TypeError(f"{argument} must be a string, got {describe(part)}.")
    if "/" in part or os.sep in part:
        raise ValueError(f"{argument} must be part of a file name, got {part!r}.")


def _identity(path: Path) -> tuple[int, int]:
    """Tell a file or a folder from another that has had its name."""
    status = path.stat()
    return status.st_ino, status.st_mtime_ns


def _check_and_sync(path: Path) -> None:
    """Put `path` on the disk, or raise unless it is all that there is in its folder."""
    made = sorted(os.listdir(path.parent))
    if made != [path.name] or not path.exists():
        raise ValueError(
            f"write must make one file or folder at the path that it is given, {path.name!r}, "
            f"but it made {made}. If it adds an extension, pass that as suffix. If it works in "
            "the background, wait for it."
        )
    for inner in path.parent.rglob("*"):
        if not inner.is_symlink() and (inner.is_file() or inner.is_dir()):
            sync(inner)
