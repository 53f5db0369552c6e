"""`rdfml predict`"""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from rdfml_ext._support import ranks
from rdfml_ext._support.devices import resolve_device
from rdfml_ext._support.errors import InputError, check_count, check_range
from rdfml_ext._support.progress import progress_bar
from rdfml_ext.cli import options as o
from rdfml_ext.cli.encoders import SourceOrClassifier, Support, open_classifier
from rdfml_ext.cli.output import say, say_csv, say_tabbed
from rdfml_ext.data.readers import image_files
from rdfml_ext.learners import FewShotClassifier

_FILES_AT_ONCE = 32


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
) -> None:
    """Classify images, given a few examples of each class."""
    if as_json and as_csv:
        raise InputError("choose one of --json and --csv")
    if not images and save is None:
        raise InputError("name the images to classify, or a file to --save the classifier to")
    check_count("--top", 1 if top is None else top)
    check_range("--reject", reject or 0, 0, 0.99)
    files = [file for path in images or () for file in _files_at(path)]
    classifier = open_classifier(run, support, head, resolve_device(device))
    if classifier is None:
        raise InputError("give a folder of examples with --support")
    if save is not None:
        ranks.on_first_rank(lambda: classifier.save(save))
    count = min(top or int(probabilities), len(classifier.classes))
    answers = _answers(classifier, files, count, reject)
    if as_json:
        say(json.dumps(list(answers)))
        return
    if as_csv:
        others = (
            f"{name}_{rank}" for rank in range(1, count + 1) for name in ("class", "probability")
        )
        say_csv(["image", "label", *others])
    for answer in answers:
        label, likeliest = (
            answer["label"],
            [v for one in answer.get("top", ()) for v in one.values()],
        )
        if as_csv:
            say_csv([answer["image"], label, *likeliest])
        elif label is None:
            say_tabbed([answer["image"], "(none of these)", *likeliest])
        else:
            say_tabbed([answer["image"], label, *likeliest[1:]])


def _files_at(path: Path) -> list[Path]:
    if not path.exists():
        raise InputError(f"{path}: no such file or folder")
    if not (files := image_files(path) if path.is_dir() else [path]):
        raise InputError(f"{path} holds no images")
    return files


def _answers(
    classifier: FewShotClassifier, files: Sequence[Path], count: int, reject: float | None
) -> Iterator[dict[str, Any]]:
    with progress_bar(files, "classifying") as bar:
        for start in range(0, len(files), _FILES_AT_ONCE):
            part = files[start : start + _FILES_AT_ONCE]
            probabilities, unknown = classifier.assess(part, reject=reject)
            bar.clear()
            for file, row, rejected in zip(part, probabilities, unknown, strict=True):
                ranked = zip(*(t.tolist() for t in row.topk(max(count, 1))), strict=True)
                top = [
                    {"label": classifier.classes[i], "probability": round(p, 4)} for p, i in ranked
                ]
                answer = {"image": str(file), "label": None if rejected else top[0]["label"]}
                yield answer | ({"top": top} if count else {})
            bar.update(len(part))
