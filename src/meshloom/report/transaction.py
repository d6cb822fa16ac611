"""Puts several files in a folder, all or none: each is first written to a staging area, and then renamed."""

import hashlib
import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

STAGING = ".meshloom-partial"


def checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


@contextmanager
def staging_area(folder: Path) -> Iterator[Path]:
    """A place in the folder for the new files and those that they displace. Runs into one folder take turns, so one
    that is already there was left by a kill. Folders that are made for a run that fails are removed."""
    staged = folder / STAGING
    with ExitStack() as stack:
        stack.callback(_remove_empty, [each for each in (folder, *folder.parents) if not each.exists()])
        folder.mkdir(parents=True, exist_ok=True)
        if sys.platform != "win32":
            import fcntl

            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            with suppress(OSError):  # some network file systems cannot lock a folder
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        shutil.rmtree(staged, ignore_errors=True)
        staged.mkdir()
        stack.callback(shutil.rmtree, staged, ignore_errors=True)
        yield staged


def stage(staged: Path, name: str, content: bytes | str) -> str:
    """Writes a file for `commit` to move, and gives its checksum."""
    path, data = staged / "new" / name, content.encode() if isinstance(content, str) else content
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return checksum(data)


def commit(folder: Path, staged: Path, moves: list[tuple[str | None, str]]) -> None:
    """Puts each staged file, or nothing, at a name in the folder, and undoes it all on any failure. It only renames,
    so nothing is written through a link."""
    with ExitStack() as undo:
        for number, (source, name) in enumerate(moves):
            path = folder / name
            if os.path.lexists(path):
                undo.callback(_move_if_there, staged / str(number), path)
                path.replace(staged / str(number))
            if source:
                undo.callback(_remove_empty, [each for each in path.parents if not each.exists()])
                path.parent.mkdir(parents=True, exist_ok=True)
                undo.callback(path.unlink, missing_ok=True)
                (staged / "new" / source).replace(path)
        undo.pop_all()
    _remove_empty(folder / parent for source, name in moves if not source for parent in Path(name).parents[:-1])


def _move_if_there(source: Path, path: Path) -> None:
    if os.path.lexists(source):
        source.replace(path)


def _remove_empty(folders: Iterable[Path]) -> None:
    for folder in folders:
        with suppress(OSError):
            folder.rmdir()
