"""Save checkpoints so that a crash never damages the last good one."""

import contextlib
import glob
import itertools
import os
import re
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, SupportsInt

from rlmetrics._base.checks import check_callable, describe, whole_number
from rlmetrics._stateful import envelope, files
from rlmetrics._stateful.locks import Lock
from rlmetrics.comm.protocol import Communicator, check_travels, resolve
from rlmetrics.training._process import warn_if_one_of_several

_DIGITS = 12


class Checkpoints:
    """Files or folders `<name>-<step><suffix>` in `folder`, each made by `write(path)` on rank 0.

    `keep=None` keeps all, and `keep=0` saves nothing. It does not communicate, and its only state
    is the folder.

    >>> with tempfile.TemporaryDirectory() as folder:
    ...     checkpoints = Checkpoints(folder, lambda path: path.write_text("weights"), keep=2)
    ...     saved = [checkpoints.save(step) for step in (100, 200, 300)]
    ...     checkpoints.rewind(200)
    ...     print(checkpoints.latest().name, sorted(os.listdir(folder)))
    model-000000000200 ['model-000000000200', 'model-000000000300.dropped']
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
        self._folder = files.as_path("folder", folder)
        self._write = write
        self._keep = None if keep is None else whole_number("keep", keep, minimum=0)
        self._name, self._suffix = name, suffix
        self._comm = resolve(comm)
        self._lock = Lock("Checkpoints")
        self._warned = False
        if comm is None:
            warn_if_one_of_several("Checkpoints")

    def save(self, step: SupportsInt) -> Path | None:
        """Save, and remove the checkpoints of earlier steps beyond the newest `keep`.

        Returns the new one's path, or None on other ranks and with `keep=0`.
        """
        step = whole_number("step", step, minimum=0)
        if self._comm.rank != 0 or self._keep == 0:
            return None
        path = self._folder / f"{self._name}-{step:0{_DIGITS}d}{self._suffix}"
        found = self._lock.run(lambda: self._save(step, path))
        if found and found[-1][0] > step and not self._warned:
            self._warned = True
            warnings.warn(
                f"Step {step} was saved, but latest() will return {found[-1][1]}, of a later step. "
                f"If that run is abandoned, call Checkpoints.rewind({step}).",
                stacklevel=2,
            )
        return path

    def _save(self, step: int, path: Path) -> list[tuple[int, Path]]:
        """Return the checkpoints that there were before any was removed."""
        with self._scratch() as scratch:
            new = scratch / path.name
            self._write(new)
            made = sorted(os.listdir(scratch))
            if made != [path.name] or not new.exists():
                raise ValueError(
                    f"write must make one file or folder at the path that it is given, "
                    f"{path.name!r}, but it made {made}. If it adds an extension, pass that as "
                    "suffix. If it works in the background, wait for it."
                )
            files.sync(new)
            if path.exists() and (path.is_dir() or new.is_dir()):
                self._replaced.mkdir()
                files.move(path, self._replaced / path.name)
            files.move(new, path)
            self._clear_replaced(scratch)
            found = self._find(self._folder)
            earlier = [old for other, old in found if other <= step]
            for old in earlier[: -self._keep] if self._keep else []:
                with contextlib.suppress(FileNotFoundError):
                    os.replace(old, scratch / old.name)  # No one must see half of a folder.
        return found

    def rewind(self, step: SupportsInt) -> None:
        """On rank 0, rename the checkpoints after `step` to `<name>.dropped`."""
        step = whole_number("step", step)
        if self._comm.rank == 0 and self.latest() is not None:
            self._lock.run(lambda: self._rewind(step))

    def _rewind(self, step: int) -> None:
        with self._scratch():
            for path in (path for other, path in self._find(self._folder) if other > step):
                ends = (f".dropped.{n}" if n else ".dropped" for n in itertools.count())
                names = (path.with_name(path.name + end) for end in ends)
                files.move(path, next(name for name in names if not os.path.lexists(name)))

    def latest(self) -> Path | None:
        """Return the checkpoint with the greatest step, or None."""
        found = dict(self._find(self._replaced) + self._find(self._folder))
        return found[max(found)] if found else None

    @property
    def _replaced(self) -> Path:
        """A folder cannot be renamed over another, so the older one waits here for a moment."""
        return self._folder / f".{self._name}{self._suffix}.replaced"

    @contextlib.contextmanager
    def _scratch(self) -> Iterator[Path]:
        """A new folder, so that no other process's half-written file can be taken for this one."""
        prefix = f".{self._name}{self._suffix}.partial-"
        self._folder.mkdir(parents=True, exist_ok=True)
        for left_by_a_kill in self._folder.glob(f"{glob.escape(prefix)}*"):
            shutil.rmtree(left_by_a_kill, ignore_errors=True)
        scratch = Path(tempfile.mkdtemp(prefix=prefix, dir=self._folder))
        try:
            self._clear_replaced(scratch)
            yield scratch
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def _clear_replaced(self, scratch: Path) -> None:
        """Discard a checkpoint that was replaced, or put it back if its successor never came."""
        for _, old in self._find(self._replaced):
            if not (self._folder / old.name).exists():
                files.move(old, self._folder / old.name)
        if self._replaced.exists():
            os.replace(self._replaced, scratch / "replaced")
            shutil.rmtree(scratch / "replaced")

    def _find(self, folder: Path) -> list[tuple[int, Path]]:
        own = re.compile(rf"{re.escape(self._name)}-([0-9]{{{_DIGITS},}}){re.escape(self._suffix)}")
        try:
            paths = list(folder.iterdir())
        except FileNotFoundError:
            return []
        return sorted((int(m[1]), p) for p in paths if (m := own.fullmatch(p.name)) and p.exists())

    def __getstate__(self) -> dict[str, Any]:
        check_travels(self._comm)
        return self._copy_state()

    def _copy_state(self) -> dict[str, Any]:
        return vars(self) | {"_folder": str(self._folder), "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _folder=Path(state["_folder"]), _lock=Lock("Checkpoints"))

    def __deepcopy__(self, memo: dict[int, Any]) -> "Checkpoints":
        memo[id(self._comm)] = self._comm
        return envelope.deep_copy(self, self._copy_state(), memo)
