"""`rdfml predict`"""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from rdfml_ext._support import ranks
from rdfml_ext._support.devices import resolve_device
from rdfml_ext._support.errors import InputError, check_count, check_range
from rdfml_ext._support.file_kinds import CLASSIFIER, check_replaceable
from rdfml_ext._support.progress import progress_bar
from rdfml_ext.cli import options as o
from rdfml_ext.cli.encoders import LearnFrom, SourceOrClassifier, Support, fitted_classifier
from rdfml_ext.cli.output import complain, say, say_csv, say_tabbed
from rdfml_ext.data.decoding import unreadable
from rdfml_ext.data.readers import image_files
from rdfml_ext.data.sorting import file_under, folder_name
from rdfml_ext.learners import FewShotClassifier

_FILES_AT_ONCE = 256
_NONE_OF_THESE = "(none of these)"

Answer = dict[str, Any]


def predict(
    run: SourceOrClassifier,
    images: Annotated[
        list[Path] | None, Argument(metavar="IMAGE...", help="Image files, or folders of them.")
    ] = None,
    support: Support = None,
    head: o.Head = None,
    probabilities: Annotated[
        bool, Option("--probabilities", help="Give each answer's probability.")
    ] = False,
    top: Annotated[
        int | None, Option("--top", "--top-k", help="Give this many classes, with probabilities.")
    ] = None,
    reject: Annotated[
        float | None,
        Option(
            help="Answer 'none of these' where it seems so, and for this share of known images."
        ),
    ] = None,
    save: Annotated[Path | None, Option(help="Write the fitted classifier to this file.")] = None,
    device: o.Device = None,
    as_json: o.Json = False,
    as_csv: Annotated[bool, Option("--csv", help="Print CSV, and nothing else.")] = False,
    learn_from: LearnFrom = None,
    sort_into: Annotated[
        Path | None, Option(help="Copy each photo into a folder for its answer, under this one.")
    ] = None,
    link: Annotated[bool, Option("--link", help="With --sort-into, link and do not copy.")] = False,
    trusted: o.Trusted = False,
) -> None:
    """Classify images, given a few examples of each class."""
    if as_json and as_csv:
        raise InputError("choose one of --json and --csv")
    if not images and save is None:
        raise InputError("name the images to classify, or a file to --save the classifier to")
    check_count("--top", 1 if top is None else top)
    check_range("--reject", reject or 0, 0, 0.99)
    if link and sort_into is None:
        raise InputError("--link needs --sort-into")
    if save is not None:
        check_replaceable(save, CLASSIFIER, inputs=[run, support, *(images or ())])
    if sort_into is not None:
        _check_apart(sort_into, [support, learn_from, *(images or ())])
    files = [file for path in images or () for file in _files_at(path)]
    classifier = fitted_classifier(run, support, head, resolve_device(device), trusted, learn_from)
    if save is not None:
        ranks.on_first_rank(lambda: classifier.save(save))
    count = min(top or int(probabilities), len(classifier.classes))
    broken: list[Path] = []
    answers = _answers(classifier, files, count, reject, broken)
    if sort_into is not None and ranks.rank() == 0:
        answers = _sorted_into(sort_into, answers, link)
    _say_answers(answers, count, as_json, as_csv)
    if broken:
        raise Exit(2)


def _check_apart(folder: Path, inputs: Sequence[Path | None]) -> None:
    """The copies would be read as further photos next time, or even as examples."""
    for source in filter(None, inputs):
        if folder.resolve().is_relative_to(source.resolve()):
            raise InputError(f"--sort-into {folder} lies within the input {source}; choose another")


def _sorted_into(folder: Path, answers: Iterator[Answer], link: bool) -> Iterator[Answer]:
    for answer in answers:
        name = _NONE_OF_THESE if answer["label"] is None else folder_name(answer["label"])
        file_under(Path(answer["image"]), folder / name, link)
        yield answer


def _say_answers(answers: Iterator[Answer], count: int, as_json: bool, as_csv: bool) -> None:
    if as_json:
        say(json.dumps(list(answers)))
        return
    if as_csv:
        others = (
            f"{name}_{rank}" for rank in range(1, count + 1) for name in ("class", "probability")
        )
        say_csv(["image", "label", *others])
    for answer in answers:
        label = answer["label"]
        likeliest = [value for one in answer.get("top", ()) for value in one.values()]
        if as_csv:
            say_csv([answer["image"], label, *likeliest])
        elif label is None:
            say_tabbed([answer["image"], _NONE_OF_THESE, *likeliest])
        else:
            say_tabbed([answer["image"], label, *likeliest[1:]])


def _files_at(path: Path) -> list[Path]:
    if not path.exists():
        raise InputError(f"{path}: no such file or folder")
    if not (files := image_files(path) if path.is_dir() else [path]):
        raise InputError(f"{path} holds no images")
    return files


def _assessed(
    classifier: FewShotClassifier, files: Sequence[Path], reject: float | None, broken: list[Path]
) -> tuple[Sequence[Path], Any, Any]:
    """The files that can be read, and their assessment. The others are named, and join `broken`."""
    try:
        return files, *classifier.assess(files, reject=reject)
    except InputError:
        if not (faults := dict(unreadable(files))):
            raise
    for error in faults.values():
        complain("error", error)
    broken += faults
    return _assessed(classifier, [file for file in files if file not in faults], reject, broken)


def _answers(
    classifier: FewShotClassifier,
    files: Sequence[Path],
    count: int,
    reject: float | None,
    broken: list[Path],
) -> Iterator[Answer]:
    with progress_bar(files, "classifying") as bar:
        for start in range(0, len(files), _FILES_AT_ONCE):
            wanted = files[start : start + _FILES_AT_ONCE]
            part, probabilities, unknown = _assessed(classifier, wanted, reject, broken)
            bar.clear()
            for file, row, rejected in zip(part, probabilities, unknown, strict=True):
                ranked = zip(*(t.tolist() for t in row.topk(max(count, 1))), strict=True)
                top = [
                    {"label": classifier.classes[i], "probability": round(p, 4)} for p, i in ranked
                ]
                answer = {"image": str(file), "label": None if rejected else top[0]["label"]}
                yield answer | ({"top": top} if count else {})
            bar.update(len(wanted))
