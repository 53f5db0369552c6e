"""Asking black boxes, so that no query is repeated and no budget is passed, even across a kill."""

import hashlib
import sqlite3
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from rdfml_ext._support.errors import InputError, first_line
from rdfml_ext._support.storage import check_format
from rdfml_ext.data.images import to_floats
from rdfml_ext.pool.black_box import as_logits
from rdfml_ext.pool.pool import ModelPool

FORMAT = 1
_BATCH = 50  # The images of one call, whose answers a kill or a failure loses.
_SCHEMA = f"""
    PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;
    CREATE TABLE IF NOT EXISTS answers (
        teacher TEXT, images BLOB, count INTEGER, answers BLOB, PRIMARY KEY (teacher, images)
    );
    PRAGMA user_version = {FORMAT};
"""


class AnswerLog:
    """Every batch of images that a run has given a black box, and its answers if they came.

    A batch is noted before it is sent. So one that fails is paid for, and is not sent again.
    """

    def __init__(self) -> None:
        self._rows: dict[tuple[str, bytes], tuple[int, bytes | None]] = {}
        self._spent = Counter[str]()
        self._path: Path | None = None
        self._database: sqlite3.Connection | None = None
        self._replaces = False

    @contextmanager
    def kept_in(self, path: Path, replace: bool) -> Iterator[None]:
        """Mirror the log in this file, whose content is taken up unless it is replaced."""
        self._path, self._replaces = path, replace
        try:
            if self._rows or (path.exists() and not replace):
                self._open()
            yield
            if replace and self._database is None:
                path.unlink(missing_ok=True)
        except sqlite3.Error as error:
            raise InputError(f"{path}: {first_line(error)}") from error
        finally:
            if self._database is not None:
                self._database.close()
            self._path = self._database = None

    def _open(self) -> sqlite3.Connection | None:
        if self._database is None and self._path is not None:
            if self._replaces:
                self._path.unlink(missing_ok=True)
            self._database = database = sqlite3.connect(self._path, isolation_level=None)
            check_format(
                database.execute("PRAGMA user_version").fetchone()[0] or 1, self._path, FORMAT
            )
            database.executescript(_SCHEMA)
            rows = [(*key, *value) for key, value in self._rows.items()]
            database.executemany("INSERT OR IGNORE INTO answers VALUES (?, ?, ?, ?)", rows)
            for teacher, images, count, answers in database.execute("SELECT * FROM answers"):
                self._remember((teacher, images), count, answers)
        return self._database

    def _remember(self, key: tuple[str, bytes], count: int, answers: bytes | None) -> None:
        self._spent[key[0]] += count * (key not in self._rows)
        self._rows[key] = count, answers

    def _write(self, key: tuple[str, bytes], count: int, answers: bytes | None) -> None:
        if (database := self._open()) is not None:
            row = *key, count, answers
            database.execute("INSERT OR REPLACE INTO answers VALUES (?, ?, ?, ?)", row)
        self._remember(key, count, answers)

    def ask(self, pool: ModelPool, index: int, images: Tensor) -> tuple[Tensor, Tensor]:
        """Give the rows of these (N, 3, H, W) bytes that a teacher has answered, and its logits."""
        teacher, rows, found = pool[index], [torch.arange(0)], list[Tensor]()
        name, budget = f"{index} {teacher.label!a} {teacher.input_size}", teacher.max_queries
        for start in range(0, len(images), _BATCH):
            part = torch.arange(start, min(start + _BATCH, len(images)))
            key = name, hashlib.sha256(images[part].contiguous().numpy().data).digest()[:16]
            if key not in self._rows and self._spent[name] + len(part) <= budget:
                model = pool.load(index, torch.device("cpu"))
                self._write(key, len(part), None)
                try:
                    answers = model(to_floats(images[part]))
                    if found and answers.shape[1:] != found[0].shape[1:]:
                        raise InputError(
                            f"returned the shape {tuple(answers.shape)}, unlike before"
                        )
                except InputError as error:
                    raise InputError(
                        f"teacher {index} of the pool, {teacher.name}, {error}. A run with a "
                        "folder keeps the answers so far, and can be resumed"
                    ) from error
                self._write(key, len(part), safetensors.torch.save({"": answers.contiguous()}))
            if stored := self._rows.get(key, (0, None))[1]:
                found.append(safetensors.torch.load(stored)[""])
                rows.append(part)
        return torch.cat(rows), as_logits(torch.cat(found)) if found else torch.zeros(0, 1)
