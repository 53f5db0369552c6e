"""Libraries of models, which the part of a name before its colon stands for."""

import functools
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, ClassVar

from torch import nn

from rdfml_ext._support.errors import InputError, check_choice, check_count, optional_import
from rdfml_ext._support.files import read_json_object
from rdfml_ext._support.registry import Registry, register
from rdfml_ext.nn.backbones import BACKBONES, MAX_CLASSES

Builder = Callable[[], nn.Module]


class TeacherSource:
    """Gives the models named "SOURCE:MODEL", once it is decorated with `register`.

    A name may come from an untrusted `pool.json`, so look it up, and never import or run it.

    Attributes:
        arguments: The keys that `arch_args` may have. They should only shape a model: others,
            such as `pretrained`, would fetch or open files.

    Example:
        >>> @rx.register
        ... class Zoo(rx.TeacherSource):
        ...     name = "zoo"
        ...
        ...     def published(self, model):
        ...         return lambda: rx.nn.Conv4(int(model), num_classes=5), {"input_size": 32}
        >>> rx.Teacher.from_name("zoo:8").facts.num_classes
        5
    """

    name: ClassVar[str]
    arguments: ClassVar[Collection[str]] = ("num_classes",)

    def published(self, model: str) -> tuple[Builder, Mapping[str, Any]]:
        """Give `Teacher.from_name` a loader of the trained model, and how to feed it.

        The second holds keyword arguments of `Teacher`, with `input_size` among them.
        """
        raise InputError(f"{self.name} has no published models")

    def architecture(self, model: str, input_size: int, **arguments: Any) -> nn.Module:
        """Give `Teacher.from_file` the untrained model."""
        raise InputError(f"{self.name} models load by name or from a folder, not from one file")

    def infer_arguments(
        self, model: str, keys: Collection[str], given: Mapping[str, Any]
    ) -> Mapping[str, Any]:
        """Further arguments of `architecture`, from the keys in a checkpoint."""
        return {}


TEACHER_SOURCES: Registry[TeacherSource] = Registry("teacher source", TeacherSource)


def source_of(name: str) -> tuple[TeacherSource, str]:
    """Give the source and the model's own name.

    A name without a colon is a registered backbone's.
    """
    if ":" not in name:
        return _Backbones(), name
    source, _, model = name.partition(":")
    if source not in TEACHER_SOURCES:
        check_choice("model library", source, list(TEACHER_SOURCES))
    return TEACHER_SOURCES[source](), model


def square_side(height: int, width: int) -> int:
    if height != width:
        raise InputError(f"it takes images of {height} x {width} pixels, and only squares are fed")
    return height


def _check_sizes(arguments: Mapping[str, Any]) -> None:
    for key, value in arguments.items():
        check_count(key, value, 1, MAX_CLASSES if key == "num_classes" else 1024)


class _Backbones(TeacherSource):
    name = "built-in"
    arguments = ("width", "num_classes", "in_channels")

    def published(self, model: str) -> tuple[Builder, Mapping[str, Any]]:
        prefixes = ", ".join(f"{source}:" for source in TEACHER_SOURCES)
        raise InputError(
            f"the name of a model starts with its library, as in timm:{model}; there are {prefixes}"
        )

    def architecture(self, model: str, input_size: int, **arguments: Any) -> nn.Module:
        if model not in BACKBONES:
            raise InputError(
                f"unknown arch {model!r}; choose from {', '.join(BACKBONES)}, or name its library, "
                f"as in torchvision:{model} or timm:{model}"
            )
        return BACKBONES[model](**arguments, input_size=input_size)


@register
class Torchvision(TeacherSource):
    name = "torchvision"
    arguments = ("num_classes", "aux_logits", "transform_input")
    _INCEPTIONS = ("googlenet", "inception_v3")

    @staticmethod
    def _check_classifier(models: Any, model: str) -> None:
        if model in set(models.list_models()) - set(models.list_models(models)):
            raise InputError("it is a detector or the like, and only image classifiers can teach")
        check_choice("torchvision classifier", model, models.list_models(models))

    def published(self, model: str) -> tuple[Builder, Mapping[str, Any]]:
        models = optional_import("torchvision.models", "torchvision")
        self._check_classifier(models, model)
        weights = models.get_model_weights(model).DEFAULT
        recipe = weights.transforms()
        preprocessing = {"input_size": recipe.crop_size[0], "mean": recipe.mean, "std": recipe.std}
        return functools.partial(models.get_model, model, weights=weights), preprocessing

    def architecture(self, model: str, input_size: int, **arguments: Any) -> nn.Module:
        models = optional_import("torchvision.models", "torchvision")
        self._check_classifier(models, model)
        for key in ("aux_logits", "transform_input"):
            if not isinstance(arguments.get(key, False), bool):
                raise InputError(f"{key} must be true or false, not {arguments[key]!r}")
        _check_sizes({key: value for key, value in arguments.items() if key == "num_classes"})
        quick = {"init_weights": False} if model in self._INCEPTIONS else {}
        return models.get_model(model, weights=None, **quick, **arguments)

    def infer_arguments(
        self, model: str, keys: Collection[str], given: Mapping[str, Any]
    ) -> Mapping[str, Any]:
        if model not in self._INCEPTIONS:
            return {}
        if "transform_input" not in given:
            raise InputError(
                f"the weights of {model} do not record transform_input; set it in arch_args, to "
                "true if they stem from torchvision's published ones, and else to false"
            )
        return {"aux_logits": any(re.search(r"\b(aux[12]|AuxLogits)\.", key) for key in keys)}


@register
class Timm(TeacherSource):
    name = "timm"
    arguments = ("num_classes", "in_chans", "img_size")

    def published(self, model: str) -> tuple[Builder, Mapping[str, Any]]:
        timm, model = optional_import("timm", "timm"), model.removeprefix("timm/")
        if model.startswith("local-dir:"):
            config = self._config_in(timm, Path(model.partition(":")[2]).expanduser())
        elif model.startswith(("hf-hub:", "hf_hub:")):
            stored, *_ = timm.models.load_model_config_from_hf(model.partition(":")[2])
            config = self._preprocessing_in(timm, stored)
        elif (config := timm.get_pretrained_cfg(model, allow_unregistered=False)) is None:
            check_choice("timm model", model, timm.list_pretrained())
        preprocessing = {
            "input_size": square_side(*config.input_size[-2:]),
            "mean": config.mean,
            "std": config.std,
        }
        return functools.partial(timm.create_model, model, pretrained=True), preprocessing

    @staticmethod
    def _config_in(timm: Any, folder: Path) -> Any:
        stored = read_json_object(folder / "config.json")
        check_choice("timm architecture", stored.get("architecture"), timm.list_models())
        return Timm._preprocessing_in(timm, stored.get("pretrained_cfg", stored))

    @staticmethod
    def _preprocessing_in(timm: Any, own: Any) -> Any:
        try:
            return timm.models.PretrainedCfg(**{k: own[k] for k in ("input_size", "mean", "std")})
        except (KeyError, TypeError):
            raise InputError("its config.json lacks input_size, mean or std") from None

    def architecture(self, model: str, input_size: int, **arguments: Any) -> nn.Module:
        timm = optional_import("timm", "timm")
        check_choice("timm architecture", model, timm.list_models())
        _check_sizes(arguments)
        return timm.create_model(model, pretrained=False, **arguments)
