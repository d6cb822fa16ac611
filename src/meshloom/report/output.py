"""Decides which files a run may replace, so that none of the user's is lost. `transaction` then writes them.

A folder's manifest has the checksum of each file that meshloom wrote there, and a lone file ends with its own.
"""

import hashlib
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec

from meshloom import progress
from meshloom.errors import BadInput, Span, abridged
from meshloom.report.transaction import checksum, commit, stage, staging_area
from meshloom.report.unlisted import unlisted_files

MANIFEST = ".meshloom.json"
SWEEP_RESULTS = "results.csv"
WAY_OUT = "name another output, or give --force to replace"

OutputKind = Literal["report", "code", "sweep"]
Files = Iterable[tuple[str, bytes | str | None]]
"""Paths inside a folder, with what each holds. None keeps the file that is there as part of the run."""


class Listed(msgspec.Struct, frozen=True):
    """A file in the manifest. While it is being replaced it has two checksums, in case the process is killed."""

    kind: OutputKind
    sha256: tuple[str, ...]


class Manifest(msgspec.Struct, frozen=True):
    """`design` is the checksum of the design that the files describe, where there is only one."""

    format: Literal[1]
    files: dict[str, Listed]
    design: str = ""


@dataclass(frozen=True)
class Destination:
    """A folder or a lone file to write. `inputs` are the files that the run read, and `force` is `--force`."""

    path: Path
    inputs: Collection[Path] = ()
    force: bool = False

    def check(self, kind: OutputKind, names: Collection[str]) -> None:
        """Refuses a folder now, before a long run, if it would refuse these files at the end."""
        with writing(self.path):
            self._in_the_way(kind, names, self._manifest(names))

    def write_folder(self, kind: OutputKind, files: Files, design: bytes = b"", beside: bool = False) -> None:
        """Replaces the run that the folder holds. With `beside`, files of another kind stay if they are of the same
        `design`, so that a design's report and its code can share a folder."""
        folder, subject = self.path, checksum(design) if design else ""
        with writing(folder), staging_area(folder) as staged:
            made, kept = {}, set()
            for name, content in files:
                if content is None:
                    kept.add(name)
                else:
                    made[name] = Listed(kind, (stage(staged, name, content),))
            old = self._manifest(made)
            removed = self._in_the_way(kind, made, old)
            if beside and subject and old.design == subject:
                kept |= {name for name, file in old.files.items() if file.kind != kind}
            listed = dict(made)
            for name, file in old.files.items():
                if name in made or not os.path.lexists(folder / name):
                    continue
                if name in kept or self._is_input(folder / name):
                    listed[name] = file
                elif _is_unchanged(folder, name, file):
                    removed.append(name)
                else:
                    progress.log.info("kept %s, which has been edited since meshloom wrote it", folder / name)
            either = old.files | {
                name: Listed(kind, (*file.sha256, *old.files.get(name, file).sha256)) for name, file in made.items()
            }
            stage(staged, f"{MANIFEST}.either", msgspec.json.encode(Manifest(1, either)))
            stage(staged, MANIFEST, msgspec.json.encode(Manifest(1, listed, subject)) + b"\n")
            moves = [(f"{MANIFEST}.either", MANIFEST), *((None, name) for name in removed)]
            commit(folder, staged, [*moves, *((name, name) for name in (*made, MANIFEST))])

    def write_file(self, text: str, comment: str) -> None:
        """A lone file, whose last line is a `comment` with the checksum of the rest. An empty file is nobody's."""
        seal, body = f"{comment} meshloom sha256 ".encode(), text.encode()
        with writing(self.path):
            fault = _FOREIGN if self.path.is_symlink() else None
            if not fault and self.path.is_file() and (old := self.path.read_bytes()):
                before, found, last = old.rpartition(seal)
                fault = _fault(bool(found), last == f"{checksum(before)}\n".encode())
        self.replace_file(body + seal + f"{checksum(body)}\n".encode(), fault)

    def replace_file(self, content: bytes, fault: str | None = None) -> None:
        """`fault` is why the file that is there may not be replaced, if it may not."""
        path = self.path
        with writing(path):
            self._refuse({path: fault})
            with staging_area(path.parent) as staged:
                stage(staged, path.name, content)
                commit(path.parent, staged, [(path.name, path.name)])

    def _manifest(self, names: Collection[str]) -> Manifest:
        path = self.path / MANIFEST
        if not os.path.lexists(path):
            found = unlisted_files(self.path, names)
            return Manifest(1, {name: Listed("report", (_file_checksum(self.path / name),)) for name in found})
        with suppress(msgspec.MsgspecError, UnicodeError, RecursionError):
            if path.is_file():
                return msgspec.json.decode(path.read_bytes(), type=Manifest)
        self._refuse({path: "this release cannot read it as the list of what meshloom wrote here"})
        return Manifest(1, {})

    def _in_the_way(self, kind: OutputKind, names: Collection[str], old: Manifest) -> list[str]:
        """Refuses what may not be replaced, and gives the files and links that stand where folders must."""
        folder = self.path
        if kind != "sweep" and not self.force and _holds_sweep(folder):
            raise BadInput(f"this folder holds a sweep; {WAY_OUT} its reports", Span(str(folder)))
        parents = {parent for name in names for parent in Path(name).parents[:-1]}
        blocking = [each for each in parents if (folder / each).is_symlink() or (folder / each).is_file()]
        faults: dict[Path, str | None] = {folder / each: _FOREIGN for each in sorted(blocking)}
        for name in names:
            if os.path.lexists(folder / name):
                file = old.files.get(name)
                faults[folder / name] = _fault(bool(file), bool(file and _is_unchanged(folder, name, file)))
        self._refuse(faults)
        return [each.as_posix() for each in blocking]

    def _refuse(self, faults: Mapping[Path, str | None]) -> None:
        """`faults` has each path that would be replaced, with the reason that it is not meshloom's, if any."""
        for path in faults:
            if path.exists() and not (path.is_file() or path.is_symlink()):
                raise BadInput("an output goes here, and this is not an ordinary file", Span(str(path)))
        reasons = {path: _INPUT if self._is_input(path) else fault for path, fault in faults.items()}
        if not self.force and (refused := [path for path, reason in reasons.items() if reason]):
            first, *others = refused
            also = f", and {abridged(list(map(str, others)), 8)}" if others else ""
            raise BadInput(f"{reasons[first]}, so nothing was written; {WAY_OUT} it{also}", Span(str(first)))

    def _is_input(self, path: Path) -> bool:
        return any(is_same_file(path, each) for each in self.inputs)


_INPUT = "this is an input of the run"
_FOREIGN = "meshloom has no record of writing this file"
_EDITED = "this file has been edited since meshloom wrote it"


def _fault(is_ours: bool, is_unchanged: bool) -> str | None:
    """Why a file that is there may not be replaced, if it may not."""
    if not is_ours:
        return _FOREIGN
    return None if is_unchanged else _EDITED


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BadInput(f"cannot write it: {error.strerror}", Span(str(path))) from None


def is_same_file(first: Path, second: Path) -> bool:
    """By any path or link."""
    return first.exists() and second.exists() and first.samefile(second)


def _file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _is_unchanged(folder: Path, name: str, file: Listed) -> bool:
    """meshloom writes no links and nothing outside the folder, whatever a manifest says."""
    path = folder.resolve() / name
    inside = path.is_relative_to(folder.resolve()) and os.path.realpath(path) == str(path)
    return inside and path.is_file() and _file_checksum(path) in file.sha256


def swept_by(folder: Path) -> str | None:
    """The id of the sweep whose report the folder holds."""
    found = re.match(rb'\{"schema":\d+,"sweep":"(\w+)"', _first_line(folder / "report.json"))
    return found[1].decode() if found else None


def _holds_sweep(folder: Path) -> bool:
    """An unfinished sweep has only its results."""
    return bool(swept_by(folder)) or _first_line(folder / SWEEP_RESULTS).rstrip().endswith(b'"format","sweep"')


def _first_line(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.readline(2**16)
