"""The folder that a training run writes. See docs/formats.md."""

import json
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict

import filelock
import msgspec
import safetensors
from torch import nn

from rdfml_ext._support.errors import InputError, check_choice, first_line
from rdfml_ext._support.files import (
    PathLike,
    read_json_object,
    read_text,
    visible_entries,
    write_atomically,
    write_json,
)
from rdfml_ext._support.settings import Index
from rdfml_ext._support.storage import FORMAT, check_format, read_stored
from rdfml_ext.nn.encoder import Encoder, rebuild_encoder
from rdfml_ext.training.migrations import migrate

Record = dict[str, Any]


class _Record(TypedDict):
    """What is read of a line of `metrics.jsonl`."""

    step: Index
    val_accuracy: NotRequired[float]
    val_robust: NotRequired[float]
    teacher_probabilities: NotRequired[list[float]]
    table: NotRequired[list[dict[str, Any]]]


@contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """The operating system drops the lock when its holder dies, so it cannot go stale."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / ".lock")
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        raise InputError(f"another process is writing {folder}") from None
    try:
        yield
    finally:
        lock.release()


class Run:
    """The files of one run."""

    def __init__(self, folder: PathLike) -> None:
        self.folder = Path(folder).expanduser()
        self.manifest = self.folder / "run.json"
        self.checkpoint = self.folder / "checkpoint.safetensors"
        self.metrics = self.folder / "metrics.jsonl"
        self.recovered = self.folder / "recovered.png"
        self.journal = self.folder / ".journal.safetensors"

    def weights(self, which: str) -> Path:
        return self.folder / f"{which}.safetensors"

    def description(self) -> dict[str, Any]:
        """`run.json`, in the current format's terms. Its "format" stays the file's own."""
        if not self.manifest.is_file():
            raise InputError(f"{self.folder} is not a run: it has no {self.manifest.name}")
        description = read_json_object(self.manifest)
        check_format(description.get("format"), self.manifest)
        for key, kind in ("method", str), ("config", dict), ("encoder", dict), ("learner", dict):
            if not isinstance(description.get(key), kind):
                raise InputError(f"{self.manifest} has no valid {key!r}")
        for key in "preset", "train", "val":
            if not isinstance(description.get(key), dict | None):
                raise InputError(f"{self.manifest} has no valid {key!r}")
        return {"trained": True} | migrate(description)

    def classes_seen(self, classes: Iterable[Any]) -> dict[str, set[str]]:
        """Which of these names the run's "train" classes have too, and which its "val" classes."""
        description, names = self.description(), set(map(str, classes))
        stored = {part: (description.get(part) or {}).get("classes") for part in ("train", "val")}
        shared = {
            k: names & set(map(str, own)) for k, own in stored.items() if isinstance(own, list)
        }
        return {part: found for part, found in shared.items() if found}

    def records(self) -> list[Record]:
        lines = read_text(self.metrics).split("\n")[:-1] if self.metrics.exists() else []
        try:
            records = [json.loads(line) for line in lines if line.strip()]
            for record in records:
                msgspec.convert(record, _Record)
                msgspec.convert(
                    [record[key] for key in record if key.endswith("loss")], list[float]
                )
        except (ValueError, RecursionError) as error:
            raise InputError(f"{self.metrics}: {error}") from None
        return records

    def append(self, record: Record) -> None:
        with self.metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")

    def rewrite(self, records: list[Record]) -> None:
        write_atomically(
            self.metrics, "".join(json.dumps(record) + "\n" for record in records).encode()
        )

    def write_description(self, description: dict[str, Any]) -> None:
        write_json(self.manifest, {"format": FORMAT, **description})

    def files(self) -> list[Path]:
        """Those of a run's files that exist, with the manifest last."""
        results = self.weights("last"), self.weights("best"), self.metrics, self.recovered
        paths = self.checkpoint, *results, self.manifest
        return [path for path in paths if path.exists() or path.is_symlink()]

    def check_free(self, overwrite: bool) -> None:
        """Raise unless a new run may be written here. Only our own run is ever replaced."""
        files = self.files()
        try:
            self.description()
        except InputError:
            foreign = files
        else:
            if not overwrite:
                raise InputError(
                    f"{self.folder} already holds a run; use resume or overwrite, or another folder"
                )
            foreign = [p for p in files if p.suffix == ".safetensors" and _is_foreign(p)]
        if foreign:
            raise InputError(
                f"{foreign[0]} is not from a run that can be read, so it will not be replaced; "
                "move it, or use another folder"
            )
        if visible_entries(self.folder) and not overwrite:
            raise InputError(f"{self.folder} is not empty; use overwrite, or another folder")

    def successor(self) -> "Run":
        """Where a run that overwrites this one is written, until it has weights to show."""
        return Run(self.folder / ".successor")

    def give_way(self) -> None:
        """Move a successor that has its manifest into place, and drop one that has not.

        If this is cut short, calling it again finishes the work.
        """
        successor = self.successor()
        if not successor.folder.is_dir():
            return
        complete = successor.manifest.exists()
        if complete and self.manifest.exists():
            for path in self.files():
                path.unlink()
        for path in successor.files() if complete else ():
            path.replace(self.folder / path.name)
        shutil.rmtree(successor.folder)


def _is_foreign(path: Path) -> bool:
    """Sound weights that another tool wrote. A damaged file in our own run may go."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            return "rdfml" not in (file.metadata() or {})
    except (safetensors.SafetensorError, OSError):
        return False


def load_encoder(
    run: PathLike,
    which: Literal["last", "best"] = "last",
    *,
    student: nn.Module | None = None,
    trusted: bool = False,
) -> Encoder:
    """A run's encoder, on the CPU and in eval mode.

    Args:
        which: The last checkpoint, or the one that was best on the validation classes.
        student: For a run that trained your own module, another instance of it.
        trusted: Open a frozen network even if it cannot be shown to be safe to run.
    """
    check_choice("checkpoint", which, ("last", "best"))
    stored = Run(run)
    description = stored.description()
    path = stored.weights(which if description["trained"] else "last")
    if not path.exists():
        unvalidated = which == "best" and description.get("val") is None
        cause = (
            "it had no validation data"
            if unvalidated
            else "it stopped before saving one; resume it"
        )
        raise InputError(f"{stored.folder} has no {which} checkpoint: {cause}")
    weights, notes = read_stored(path)
    try:
        return rebuild_encoder(description | notes, weights, student, trusted)
    except InputError as error:
        raise InputError(f"{path}: {first_line(error)}") from None
