"""Models of Hugging Face's `transformers`, from the hub or from a folder."""

import functools
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from rdfml_ext._support.errors import InputError, first_line, optional_import
from rdfml_ext._support.files import read_json_object
from rdfml_ext._support.registry import register
from rdfml_ext.pool.adapters import adapted, adapter_tensors, base_of, is_adapter
from rdfml_ext.pool.sources import Builder, TeacherSource, square_side


def is_saved_model(folder: Path) -> bool:
    """Say whether `save_pretrained`, a Trainer or PEFT wrote this folder."""
    config = folder / "config.json"
    return is_adapter(folder) or (config.is_file() and "model_type" in read_json_object(config))


@contextmanager
def _transformers() -> Iterator[Any]:
    """Give the library, without its progress bars and its reports of weights that it made up."""
    transformers = optional_import("transformers", "huggingface")
    logging = transformers.utils.logging
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield transformers
    except InputError:
        raise
    except Exception as error:  # A damaged folder can make its loaders raise anything.
        raise InputError(first_line(error)) from error
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


@register
class HuggingFace(TeacherSource):
    name = "hf"

    def published(self, model: str) -> tuple[Builder, Mapping[str, Any]]:
        folder = Path(model).expanduser()
        if folder.is_dir():
            model = str(folder.resolve())
        elif model.startswith((".", "/", "~")):
            raise InputError("no such folder")
        with _transformers() as transformers:
            if is_adapter(folder):
                base = base_of(folder)
                found = _preprocessing(transformers, model) or _preprocessing(transformers, base)
                return functools.partial(_load_adapter, Path(model), base), found
            transformers.AutoConfig.from_pretrained(model, trust_remote_code=False)
            return functools.partial(_load, model), _preprocessing(transformers, model)


def _preprocessing(transformers: Any, model: str) -> dict[str, Any]:
    """Measure its image processor. A Trainer saves one only if it was given one."""
    folder = Path(model)
    if folder.is_dir() and not any(folder.glob("*processor_config.json")):
        config = folder / "config.json"
        if not config.is_file() or "pretrained_cfg" not in read_json_object(config):  # timm's
            return {}
    return _measured(
        transformers.AutoImageProcessor.from_pretrained(model, trust_remote_code=False)
    )


# A base stays loaded for as long as any of its adapters does.
_bases: weakref.WeakValueDictionary[tuple[str, bool, float], nn.Module] = (
    weakref.WeakValueDictionary()
)


def _load_adapter(folder: Path, base: str) -> nn.Module:
    tensors = adapter_tensors(folder)
    has_head = any(".classifier." in key for key in tensors)
    changed = max((file.stat().st_mtime for file in Path(base).glob("*")), default=0.0)
    if (shared := _bases.get(key := (base, has_head, changed))) is None:
        shared = _bases[key] = _load(base, head_follows=has_head)
    with _transformers():
        return adapted(shared, folder, tensors)


def _measured(processor: Any) -> dict[str, Any]:
    """Find what the processor does to plain colours. Its settings mean different things in each."""
    colours = [Image.new("RGB", (256, 256), colour) for colour in ("black", "white", "red")]
    pixels = processor(images=colours, return_tensors="pt")["pixel_values"].double()
    if pixels.dim() != 4:
        raise InputError("it takes patches or frames, and not whole images, which is not supported")
    black, white, red = pixels[..., pixels.shape[-2] // 2, pixels.shape[-1] // 2]
    std = 1 / (white - black)
    found = {"mean": -black * std, "std": std}
    preprocessing = {
        "input_size": square_side(*pixels.shape[-2:]),
        "bgr": bool((red - black).argmax() == 2),
    }
    for key, measured in found.items():
        plain = getattr(processor, "do_normalize", True)
        stated: Any = getattr(processor, f"image_{key}", None) if plain else float(key == "std")
        exact = stated is not None and torch.allclose(
            measured, torch.tensor(stated).double(), atol=1e-5
        )
        preprocessing[key] = stated if exact else measured.tolist()
    return preprocessing


def _load(name: str, head_follows: bool = False) -> nn.Module:
    """Load it with its classifier if the files hold one.

    The library would fill in any missing layer.
    """
    with _transformers() as transformers:
        options = {"trust_remote_code": False, "output_loading_info": True}
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        if type(config) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING and (
            config.num_labels or head_follows
        ):
            load = transformers.AutoModelForImageClassification.from_pretrained
            model, report = load(name, **options)
            if all(head_follows and "classifier" in key for key in _missing(report)):
                return model
        model, report = transformers.AutoModel.from_pretrained(name, **options)
    missing = _missing(report)
    if any(key.startswith("pooler.") for key in missing):
        model.pooler = None
    if missing := [key for key in missing if not key.startswith("pooler.")]:
        raise InputError(f"has no weight {missing[0]!r}, which {type(model).__name__} needs")
    if hasattr(getattr(model, "embeddings", None), "random_masking"):
        model.embeddings.random_masking = _without_masking
    return getattr(model, "vision_model", model)


def _without_masking(patches: Tensor, noise: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """Keep all patches, which a masked autoencoder drops and shuffles even in eval mode."""
    order = torch.arange(patches.shape[1], device=patches.device).expand(patches.shape[0], -1)
    return patches, patches.new_zeros(order.shape), order


def _missing(report: Mapping[str, Any]) -> list[str]:
    optional = ("num_batches_tracked", "mask_token")
    return sorted(key for key in report["missing_keys"] if not key.endswith(optional))
