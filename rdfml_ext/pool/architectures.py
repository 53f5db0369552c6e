"""Building models from names. A name is looked up in a registry, and never imported."""

import importlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from rdfml_ext._support.errors import InputError, check_choice, check_count, check_keys, first_line
from rdfml_ext.nn.backbones import BACKBONES, MAX_CLASSES

MAX_PARAMETERS = 1_000_000_000
# Only arguments that shape a model. Others, such as `pretrained`, would fetch or open files.
_ARGUMENTS = {
    "built-in": ("width", "num_classes", "in_channels"),
    "torchvision": ("num_classes",),
    "timm": ("num_classes", "in_chans", "img_size"),
}


def _library(name: str, extra: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise InputError(f"needs {name}, which the package's [{extra}] extra installs") from None


def constructor(
    arch: str, arguments: Mapping[str, Any], input_size: int
) -> Callable[[], nn.Module]:
    """For "conv4", "resnet12", "torchvision:NAME" or "timm:NAME"."""
    library, _, name = arch.partition(":") if ":" in arch else ("built-in", "", arch)
    check_choice("model library", library, _ARGUMENTS)
    check_keys("arch_args", arguments, _ARGUMENTS[library])
    if library == "built-in":
        check_choice("arch", name, [*BACKBONES, "torchvision:NAME", "timm:NAME"])
        return lambda: BACKBONES[name](**arguments, input_size=input_size)
    for key, value in arguments.items():
        check_count(key, value, 1, MAX_CLASSES if key == "num_classes" else 1024)
    if library == "torchvision":
        models = _library("torchvision.models", "torchvision")
        check_choice("torchvision classifier", name, models.list_models(models))
        return lambda: models.get_model(name, weights=None, **arguments)
    timm = _library("timm", "timm")
    check_choice("timm architecture", name, timm.list_models())
    return lambda: timm.create_model(name, pretrained=False, **arguments)


def outline(build: Callable[[], nn.Module]) -> nn.Module:
    """The model with no storage behind it, to check sizes before anything is allocated."""
    try:
        with torch.device("meta"):
            model = build()
    except (NotImplementedError, RuntimeError):  # Some constructors read their own tensors.
        model = build()
    except TypeError as error:
        raise InputError(f"arch_args do not suit the architecture: {first_line(error)}") from None
    count = sum(parameter.numel() for parameter in model.parameters())
    if count > MAX_PARAMETERS:
        raise InputError(
            f"the model would have {count:,} parameters, over the limit of {MAX_PARAMETERS:,}"
        )
    return model


def published(name: str) -> tuple[Callable[[], nn.Module], dict[str, Any]]:
    """A loader of "torchvision:NAME", "timm:NAME" or "hf:OWNER/NAME", and its preprocessing."""
    library, _, model = name.partition(":")
    check_choice("model library", library, ("torchvision", "timm", "hf"))
    if library == "torchvision":
        models = _library("torchvision.models", "torchvision")
        weights = models.get_model_weights(model).DEFAULT
        recipe = weights.transforms()
        preprocessing = {"input_size": recipe.crop_size[0], "mean": recipe.mean, "std": recipe.std}
        return lambda: models.get_model(model, weights=weights), preprocessing
    if library == "timm":
        timm, model = _library("timm", "timm"), model.removeprefix("timm/")
        config = timm.get_pretrained_cfg(model, allow_unregistered=False)
        preprocessing = {
            "input_size": config.input_size[-1],
            "mean": config.mean,
            "std": config.std,
        }
        return lambda: timm.create_model(model, pretrained=True), preprocessing
    transformers = _library("transformers", "huggingface")
    processor = transformers.AutoImageProcessor.from_pretrained(model, trust_remote_code=False)
    size = processor.crop_size if getattr(processor, "do_center_crop", False) else processor.size
    preprocessing = {"input_size": size.get("height") or size.get("shortest_edge")}
    if processor.do_normalize:
        preprocessing |= {"mean": processor.image_mean, "std": processor.image_std}
    load = transformers.AutoModelForImageClassification.from_pretrained
    return lambda: load(model, trust_remote_code=False), preprocessing
