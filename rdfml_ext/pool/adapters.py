"""Adapters that the `peft` package saved, each on a copy of its base that shares the weights."""

import copy
import warnings
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from torch import Tensor, nn

from rdfml_ext._support.errors import InputError, optional_import
from rdfml_ext._support.files import read_json_object
from rdfml_ext.pool.checkpoints import read_tensors

_CONFIG = "adapter_config.json"
_WEIGHTS = "adapter_model.safetensors", "adapter_model.bin"
_PREFIX = "base_model.model."


def is_adapter(folder: Path) -> bool:
    return (folder / _CONFIG).is_file()


def base_of(folder: Path) -> str:
    """Give the hub's name or the folder of the model that an adapter was trained on."""
    config = read_json_object(folder / _CONFIG)
    if config.get("megatron_config"):  # `peft` would import whichever module the file names.
        raise InputError(f"its {_CONFIG} asks for Megatron, which could run code")
    if not (name := config.get("base_model_name_or_path")) or not isinstance(name, str):
        raise InputError(f"its {_CONFIG} names no base model; set base_model_name_or_path there")
    places = Path(name).expanduser(), folder / name, folder.parent / name
    if found := next((place for place in places if (place / "config.json").is_file()), None):
        return str(found.resolve())
    if name.startswith((".", "/", "~")):
        raise InputError(f"its base model is not in {name}; correct that in its {_CONFIG}")
    return name


def adapter_tensors(folder: Path) -> dict[str, Tensor]:
    file = next((folder / name for name in _WEIGHTS if (folder / name).exists()), None)
    if file is None:
        raise InputError(f"it has no {_WEIGHTS[0]}")
    return read_tensors(file)


def adapted(base: nn.Module, folder: Path, tensors: Mapping[str, Tensor]) -> nn.Module:
    """Put an adapter on `base`, which is left as it is and lends its weights' memory."""
    peft = optional_import("peft", "peft")
    model = copy.deepcopy(base, {id(p): nn.Parameter(p.data, False) for p in base.parameters()})
    vars(model)["_shared_base"] = lambda: base  # Keeps it alive, and stays out of copies.
    for key, weight in tensors.items():  # A head of its own may have other classes.
        name, _, leaf = key.removeprefix(_PREFIX).rpartition(".")
        with suppress(AttributeError):
            if leaf == "weight" and isinstance(old := model.get_submodule(name), nn.Linear):
                model.set_submodule(
                    name, nn.Linear(old.in_features, len(weight), old.bias is not None)
                )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # What matters of them is checked below.
        config = peft.PeftConfig.from_pretrained(str(folder))
        # This option also assigns tensors where loading would write into the shared ones.
        wrapped = peft.get_peft_model(model, config, low_cpu_mem_usage=True)
        report = peft.set_peft_model_state_dict(wrapped, dict(tensors), low_cpu_mem_usage=True)
    if report.unexpected_keys:
        raise InputError(
            f"has a tensor {report.unexpected_keys[0]!r}, which fits no layer of its base"
        )
    if missing := [name for name, weight in wrapped.named_parameters() if weight.is_meta]:
        raise InputError(f"has no weight {missing[0]!r}, which its {_CONFIG} calls for")
    return wrapped.get_base_model()
