"""The folder that a training run writes. See docs/formats.md."""

import json
import shutil
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import msgspec
import safetensors

from rdfml_ext._support.errors import InputError
from rdfml_ext._support.files import (
    PathLike,
    read_json_object,
    read_text,
    replacing,
    visible_entries,
    write_atomically,
    write_json,
)
from rdfml_ext._support.settings import Index
from rdfml_ext._support.storage import FORMAT, check_format
from rdfml_ext.training import migrations

Record = dict[str, Any]


class _Record(TypedDict):
    """What is read of a line of `metrics.jsonl`."""

    step: Index
    val_accuracy: NotRequired[float]
    val_robust: NotRequired[float]
    teacher_probabilities: NotRequired[list[float]]
    table: NotRequired[list[dict[str, Any]]]


class Run:
    """The files of one run."""

    def __init__(self, folder: PathLike) -> None:
        self.folder = Path(folder).expanduser()
        self.manifest = self.folder / "run.json"
        self.checkpoint = self.folder / "checkpoint.safetensors"
        self.metrics = self.folder / "metrics.jsonl"
        self.recovered = self.folder / "recovered.png"
        self.answers = self.folder / "answers.sqlite"
        self.journal = self.folder / ".journal.safetensors"

    @classmethod
    def opened(cls, folder: PathLike) -> "Run":
        """Return the run to read. That is a whole successor, if a kill kept it from its place."""
        successor = (run := cls(folder)).successor()
        return successor if successor.manifest.exists() and successor.checkpoint.exists() else run

    def weights(self, which: str) -> Path:
        return self.folder / f"{which}.safetensors"

    def description(self) -> dict[str, Any]:
        """Return `run.json`, in the current format's terms. Its "format" stays the file's own."""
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
        return migrations.migrate_description(description)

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
        return list(map(migrations.migrate_record, records))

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
        """Return those of a run's files that exist, with the manifest last."""
        results = self.weights("last"), self.weights("best"), self.metrics, self.recovered
        paths = self.checkpoint, *results, self.manifest
        return [path for path in paths if path.exists() or path.is_symlink()]

    def check_free(self, overwrite: bool, resume: bool) -> None:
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
        answered = [p for p in visible_entries(self.folder) if p.name.startswith(self.answers.name)]
        if answered and not (resume or overwrite):
            raise InputError(f"{self.folder} holds the answers of a run; use resume or overwrite")
        if visible_entries(self.folder) != answered and not overwrite:
            raise InputError(f"{self.folder} is not empty; use overwrite, or another folder")

    def successor(self) -> "Run":
        """Return where a run that overwrites this one is written, until it has weights to show."""
        return Run(self.folder / ".successor")

    def promote_successor(self) -> None:
        """Put a successor that has its manifest in this run's place, and drop one that has not.

        It stays whole until its copy is, so if this is cut short, calling it again finishes the
        work.
        """
        successor = self.successor()
        if successor.manifest.exists():
            for path in self.files() if self.manifest.exists() else ():
                path.unlink()
            for path in successor.files():
                with replacing(self.folder / path.name) as partial:
                    shutil.copyfile(path, partial)
            successor.manifest.unlink()
        if successor.folder.is_dir():
            shutil.rmtree(successor.folder)


def _is_foreign(path: Path) -> bool:
    """Sound weights that another tool wrote. A damaged file in our own run may go."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            return "rdfml" not in (file.metadata() or {})
    except (safetensors.SafetensorError, OSError):
        return False
