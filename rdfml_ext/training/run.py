"""The folder that a training run writes. See docs/formats.md."""

import copy
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import filelock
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
from rdfml_ext._support.seeds import seeded
from rdfml_ext.learners.registry import make_learner
from rdfml_ext.nn.encoder import Encoder, EncoderSpec
from rdfml_ext.pool.checkpoints import match_weights
from rdfml_ext.training.settings import check_resumable, override
from rdfml_ext.training.storage import FORMAT, check_format, load_state, save_state

Record = dict[str, Any]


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

    def weights(self, which: str) -> Path:
        return self.folder / f"{which}.safetensors"

    def description(self) -> dict[str, Any]:
        if not self.manifest.is_file():
            raise InputError(f"{self.folder} is not a run: it has no {self.manifest.name}")
        description = read_json_object(self.manifest)
        check_format(description.get("format"), self.manifest)
        for key, kind in (("method", str), ("encoder", dict), ("learner", dict)):
            if not isinstance(description.get(key), kind):
                raise InputError(f"{self.manifest} has no valid {key!r}")
        return description

    def records(self) -> list[Record]:
        lines = read_text(self.metrics).split("\n")[:-1] if self.metrics.exists() else []
        try:
            return [json.loads(line) for line in lines]
        except ValueError as error:
            raise InputError(f"{self.metrics}: {error}") from None

    def prepare(self, description: dict[str, Any], resume: bool, overwrite: bool) -> Any:
        """Make the folder ready, and return the checkpoint to go on from, or None."""
        if resume and overwrite:
            raise InputError("choose one of resume and overwrite")
        if resume and self.manifest.exists():
            check_resumable(self.folder, self.description(), {"format": FORMAT, **description})
            return load_state(self.checkpoint) if self.checkpoint.exists() else None
        if self.manifest.exists() and not overwrite:
            raise InputError(
                f"{self.folder} already holds a run; use resume or overwrite, or another folder"
            )
        if visible_entries(self.folder) and not overwrite:
            raise InputError(f"{self.folder} is not empty; use overwrite, or another folder")
        for path in (
            self.checkpoint,
            self.weights("last"),
            self.weights("best"),
            self.metrics,
            self.recovered,
        ):
            path.unlink(missing_ok=True)
        write_json(self.manifest, {"format": FORMAT, **description})
        return None

    def append(self, record: Record) -> None:
        with self.metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")

    def rewrite(self, records: list[Record]) -> None:
        write_atomically(
            self.metrics, "".join(json.dumps(record) + "\n" for record in records).encode()
        )

    def save_weights(self, which: str, weights: dict[str, Any]) -> None:
        save_state(self.weights(which), weights)


def load_encoder(
    run: PathLike, which: Literal["last", "best"] = "last", *, student: nn.Module | None = None
) -> Encoder:
    """A run's encoder, on the CPU and in eval mode.

    Args:
        which: The last checkpoint, or the one that was best on the validation classes.
        student: For a run that trained your own module, another instance of it.
    """
    check_choice("checkpoint", which, ("last", "best"))
    stored = Run(run)
    description, path = stored.description(), stored.weights(which)
    if not path.exists():
        unvalidated = which == "best" and description.get("val") is None
        cause = (
            "it had no validation data"
            if unvalidated
            else "it stopped before saving one; resume it"
        )
        raise InputError(f"{stored.folder} has no {which} checkpoint: {cause}")
    weights = load_state(path)
    try:
        spec = override(
            EncoderSpec(), {k: v for k, v in description["encoder"].items() if k != "kind"}
        )
        with seeded("load"):
            encoder = Encoder(spec, copy.deepcopy(student))
        encoder.load_state_dict(match_weights(encoder, weights))
        encoder.learner = make_learner(description["learner"]).describe()
    except InputError as error:
        raise InputError(f"{path}: {first_line(error)}") from None
    return encoder.eval()
