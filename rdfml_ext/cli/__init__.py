"""The `rdfml` command: parse arguments, call the library, print."""

import os
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import typer
from typer.core import TyperCommand

from rdfml_ext._support.errors import DivergenceError, InputError
from rdfml_ext.cli import (
    audit,
    demo,
    evaluate,
    export,
    info,
    predict,
    pretrain,
    report,
    review,
    shrink,
    train,
)
from rdfml_ext.cli.output import complain
from rdfml_ext.data.embedding_cache import caching_embeddings
from rdfml_ext.ops._backend import retain_freed_memory


class _GroupedHelp(TyperCommand):
    """Plain-text help in which the flags stand under their groups' titles."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        groups: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            usual = "Arguments" if parameter.param_type_name == "argument" else "Options"
            if record := parameter.get_help_record(ctx):
                title = getattr(parameter, "rich_help_panel", None) or usual
                groups.setdefault(title, []).append(record)
        for title, records in groups.items():
            with formatter.section(title):
                formatter.write_dl(records)


app = typer.Typer(
    help="Few-shot encoders from pools of classifiers, without their data.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    demo.demo,
    info.info,
    pretrain.pretrain,
    train.train,
    train.settings,
    evaluate.evaluate,
    audit.audit,
    predict.predict,
    review.review,
    shrink.shrink,
    export.export,
    report.report,
):
    app.command(cls=_GroupedHelp)(command)

_UsageError = typer.BadParameter.__base__


@contextmanager
def _ranks_of_torchrun(arguments: Sequence[str]) -> Iterator[None]:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield
        return
    on_gpus = not re.search(r"--device[= ]cpu\b", " ".join(arguments)) and torch.cuda.is_available()
    if on_gpus:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    # One rank's recovery or validation can take hours. torchrun stops them all if one dies.
    dist.init_process_group("cpu:gloo,cuda:nccl" if on_gpus else "gloo", timeout=timedelta(days=7))
    try:
        yield
    finally:
        dist.destroy_process_group()


def _fail(message: object, status: int) -> int:
    complain("error", message)
    return status


def main(arguments: Sequence[str] | None = None) -> int:
    """The exit status: 2 for a user's mistake, 1 for a failed run, 130 after Ctrl-C."""
    retain_freed_memory()
    arguments = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        with _ranks_of_torchrun(arguments), warnings.catch_warnings(), caching_embeddings():
            warnings.showwarning = lambda message, *_: complain("warning", message)
            return app(arguments, prog_name="rdfml", standalone_mode=False) or 0
    except _UsageError as error:  # type: ignore[misc]
        return _fail(error.format_message(), 2)
    except InputError as error:
        return _fail(error, 2)
    except (
        FileNotFoundError,
        FileExistsError,
        IsADirectoryError,
        NotADirectoryError,
        PermissionError,
    ) as error:
        return _fail(error, 2)
    except (DivergenceError, OSError) as error:
        return _fail(error, 1)
    except (typer.Abort, KeyboardInterrupt):
        return 130
