"""`rdfml predict`"""

import json
from pathlib import Path
from typing import Annotated

import torch
from typer import Argument, Option

from rdfml_ext._support.devices import resolve_device
from rdfml_ext.cli import options as o
from rdfml_ext.data.images import read_image, to_floats
from rdfml_ext.data.readers import image_files, read_class_folders
from rdfml_ext.learners import FewShotClassifier
from rdfml_ext.training import load_encoder


def predict(
    run: o.RunFolder,
    images: Annotated[
        list[Path], Argument(metavar="IMAGE...", help="Image files, or folders of them.")
    ],
    support: Annotated[
        Path, Option(help="A folder of class folders, with a few examples in each.")
    ],
    head: o.Head = None,
    device: o.Device = None,
    as_json: o.Json = False,
) -> None:
    """Classify images, given a few examples of each class."""
    encoder = load_encoder(run).to(resolve_device(device))
    examples, size = read_class_folders(support), encoder.input_size
    labels = [examples.classes[target] for target in examples.targets.tolist()]
    classifier = FewShotClassifier(encoder, head).fit(
        examples.load(torch.arange(len(examples)), size), labels
    )
    files = [file for path in images for file in (image_files(path) if path.is_dir() else [path])]
    found = [
        (str(file), classifier.predict(to_floats(read_image(file, size))[None])[0])
        for file in files
    ]
    if as_json:
        o.say(json.dumps([{"image": file, "label": label} for file, label in found]))
    else:
        for row in found:
            o.say("\t".join(map(o.printable, row)))
