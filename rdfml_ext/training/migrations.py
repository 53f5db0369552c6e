"""All that earlier formats need, to be read as the current one. Files are left as they are."""

import itertools
import json
import statistics
import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from rdfml_ext._support.devices import autocast
from rdfml_ext._support.files import without_folders
from rdfml_ext._support.seeds import generator, seeded
from rdfml_ext._support.storage import from_json_tensor, json_tensor
from rdfml_ext.data import images, sample_episodes
from rdfml_ext.data.embedding import embed_images
from rdfml_ext.data.image_set import checksum_of_names
from rdfml_ext.data.seen import marks_of_names
from rdfml_ext.defence.trust import thresholds_by_size
from rdfml_ext.evaluation.clean import score_embeddings, task_shape
from rdfml_ext.learners import ProtoNet
from rdfml_ext.nn.encoder import Encoder, EncoderSpec
from rdfml_ext.pool import ModelPool
from rdfml_ext.pool.answer_log import digest
from rdfml_ext.pool.questions import Questions

_KINDS = {
    "ProtoNet": "protonet",
    "LogisticRegression": "logistic",
    "Anil": "anil",
    "Maml": "maml",
    "FineTune": "finetune",
    "Ensemble": "ensemble",
    "PyramidImages": "pyramid",
    "GeneratorImages": "generator",
}
_RENAMED = {
    "tasks_a_step": "tasks_per_step",
    "teachers_a_step": "teachers_per_step",
    "images_a_round": "images_per_round",
    "labellers_a_round": "labellers_per_round",
    "least_tasks": "min_tasks",
}
# For the settings that each format added, the values that give the behaviour before it.
_ADDED_IN_2: dict[str, dict[str, Any]] = {
    "distill": {"choose": False, "noise": 0.0},
    "teapot": {"plateau_restarts": False},
    "resistance": {"unify_from": 0.0, "head": "nearest-mean", "embedding_length": 1.0},
}
_ADDED_IN_3: dict[str, dict[str, Any]] = {
    "distill": {"max_macs": None, "anchored": False, "attack_steps": 1, "eps_ramp": 0.0},
    "resistance": {"attack_from": 0.0, "eps_ramp": 0.0, "scales": [1.0]},
    "teapot": {
        "support_apart": False,
        "soft_support": False,
        "crop_new": False,
        "shift_replayed": True,
        "guidance": 0.0,
        "temperature": 4.0,
        "rosy": {"distinct": False, "baseline": "moving", "every": 1, "fresh_tasks": None},
    },
}
_ROSY_BEFORE_5 = {"smooth": False, "lr": None}
# The `paper` preset of pre-training took these from the paper's text, and not from its code.
_PRETRAINING_BY_THE_TEXT = {"lr": 1e-3, "batch": 64, "precision": "auto"}
# Before format 3, a frozen run listed these settings of training, though it ignored them.
_IGNORED_BY_FROZEN = ("steps", "validate_every", "precision", "encoder")
_RENAMED_IN_4 = {"thrift": "cost_penalty"}
_NOTHING_IS_LARGE = 1e30  # The `large_macs` that stands for `choose=false`.


def migrate_description(description: dict[str, Any]) -> dict[str, Any]:
    """Translate a `run.json`. Its "format" stays the file's own."""
    steps = _from_format_1, _from_format_2, _from_format_3, _from_format_4
    for step in steps[description["format"] - 1 :]:
        description = step(description)
    return description


def migrate_record(record: dict[str, Any]) -> dict[str, Any]:
    """Before format 4, a table named each model by its whole path."""

    def short(row: dict[str, Any]) -> dict[str, Any]:
        names = {key: row[key] for key in ("model", "teacher") if isinstance(row.get(key), str)}
        return row | {key: without_folders(name) for key, name in names.items()}

    return record | {"table": list(map(short, record["table"]))} if "table" in record else record


def comparable(stored: dict[str, Any], given: dict[str, Any], version: int) -> dict[str, Any]:
    """Leave out the checksums of decoded photos, whose colours changed with format 4."""

    def without(key: str, part: Any) -> Any:
        if isinstance(part, list):
            return [without(key, item) for item in part]
        if isinstance(part, dict) and '"checksum_of_files"' in json.dumps(given.get(key)):
            return {name: value for name, value in part.items() if name != "checksum"}
        return part

    if version == 1 and stored.get("train") and "pool" in given:  # It may not have recorded that.
        stored = {"pool": given["pool"]} | stored
    return {key: without(key, part) for key, part in stored.items()} if version < 4 else stored


def comparable_pretraining(stored: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Do the same for a `pretrain.json`, which has held marks since format 4 of runs."""
    facts = {key: value for key, value in stored.items() if key != "seen"}
    facts["data"] = _without_names(facts.get("data"))
    return comparable(facts, given, 4 if "seen" in stored else 3)


def migrate_pretraining(
    stored: Any, given: dict[str, Any], paper: dict[str, Any]
) -> dict[str, Any]:
    """Give the changes that let a pool go on as the earlier `paper` preset began it."""
    if not isinstance(stored, dict) or stored.get("schedule") != paper["schedule"]:
        return {}
    return {
        key: value
        for key, value in _PRETRAINING_BY_THE_TEXT.items()
        if stored.get(key) == value and given[key] == paper[key]
    }


def migrate_checkpoint(
    description: dict[str, Any], checkpoint: Mapping[str, Any]
) -> dict[str, Any]:
    best, state = checkpoint["best"], migrate_state(description["method"], checkpoint["method"], {})
    if description["config"].get("large_macs") == _NOTHING_IS_LARGE and not state["labellers"]:
        # Without `choose`, the likeliest teachers all counted the same.
        selector = state["selector"]
        weights = selector.get("weights", torch.zeros(len(selector["credit"])))
        ranked = weights.argsort(descending=True, stable=True)
        ranked = ranked[selector["trusted"][ranked]] if "trusted" in selector else ranked
        state["labellers"] = _equal_labellers(ranked[: description["config"]["labellers"]].tolist())
    if "table" in state:
        state = migrate_record(state)
    return {
        "method": state,
        "best": best and {"calibration": [], **best},  # Format 1 measured none.
        "records": list(map(migrate_record, checkpoint["records"])),
    }


def migrate_state(
    method: str, state: Mapping[str, Any], parts: Mapping[str, Any]
) -> dict[str, Any]:
    """Translate a method's `state_dict`, which a user's own loop may have stored too.

    Before format 5 a method left some of its `parts` out. Those go on as they were set up.
    """
    result = {"calibration": [], **state}
    if method == "distill" and "lessons" in state:
        result["training_set"] = result.pop("lessons")
        result["labellers"] = result.pop("panel", _equal_labellers(state["space"]))
    for key in () if "format" in state else parts.keys() - result.keys():
        result[key] = parts[key].state_dict()
    return result


def _equal_labellers(teachers: Any) -> dict[int, Any]:
    return dict.fromkeys(sorted(teachers), (1.0, 0, None))


def migrate_fit(state: dict[str, Any], fit: str, head: str) -> list[Path]:
    """Translate a classifier's `state`, whose fit has that prefix. Give the folders it named."""
    if len(facts := from_json_tensor(state[f"{fit}facts"])) > 2:
        return []
    device, count = state[f"{fit}facts"].device, len(state[f"{fit}targets"])
    state.setdefault(f"{fit}groups", torch.arange(count))  # In format 2 each stood alone.
    origins = from_json_tensor(state[key]) if (key := f"{fit}origins") in state else [None] * count
    names = [origin and (PurePath(origin[0]).name, origin[1]) for origin in origins]
    reading = False, head == "auto", "format 3"
    state[f"{fit}origins"], state[f"{fit}facts"] = (
        json_tensor(value, device) for value in (names, [*facts, reading])
    )
    return list(dict.fromkeys(Path(origin[0]).parent for origin in origins if origin))


def screening(pool: ModelPool, val: Any, device: torch.device) -> list[dict[str, Any]]:
    """Repeat an audit of format 3, which trusted by a model's own score alone, and guarded all."""
    rng = generator(0, "audit")
    data = val.subset(torch.randperm(len(val.classes), generator=rng)[:32].tolist(), 60)
    tasks = sample_episodes(data.members, 300, **task_shape(data), rng=rng)

    def accuracy(features: Any, size: int) -> float:
        with autocast(device, "auto"):
            embeddings = embed_images(features, data, torch.arange(len(data)), size, device)
        embeddings = F.normalize(embeddings.nan_to_num(0.0, 0.0, 0.0))
        return 100 * float(score_embeddings(embeddings, tasks, ProtoNet()).mean())

    untrained = []
    for network in range(8):
        with seeded(0, "untrained", network):
            untrained.append(accuracy(Encoder(EncoderSpec()).eval().to(device), 32))
    scores = [accuracy(pool.load(i, device).features, pool[i].input_size) for i in range(len(pool))]
    chance, sizes = statistics.mean(untrained), [teacher.facts.nbytes for teacher in pool]
    gains, floor = [score - chance for score in scores], 3 * statistics.stdev(untrained)
    thresholds = [chance + least for least in thresholds_by_size(gains, sizes, floor, share=0.4)]
    return [
        {"model": teacher.name, "score": score, "trusted": score > least, "trigger": "any"}
        | {"reason": "it does not suit the validation classes" * (score <= least)}
        for teacher, score, least in zip(pool, scores, thresholds, strict=True)
    ]


def _colours_of_format_3(image: Image.Image) -> Image.Image:
    """Profiles were ignored, and each 16-bit scan got the first scale that kept its picture."""
    if not image.mode.startswith("I"):
        return images.float_pixels_as_bytes(image)
    values = np.asarray(image)
    low, high = int(values.min()), int(values.max())
    enough = min(32, len(np.unique(values)) // 2 + 1)
    for bits in (16, max(8, high.bit_length())) if low >= 0 else ():
        levels = (values * (255 / (2**bits - 1))).round()
        if levels.max() <= 255 and len(np.unique(levels)) >= enough:
            break
    else:
        levels = ((values.astype(np.float64) - low) * (255 / max(1, high - low))).round()
    return Image.fromarray(levels.astype(np.uint8))


OLD_COLOURS = {"format 3": _colours_of_format_3}


def answers_of_format_1(
    questions: Questions, pool: ModelPool, draw: Callable[[int], Tensor], audited: bool, useful: int
) -> tuple[Tensor | None, dict[int, int]]:
    """Take over the answers that an `answers.sqlite` of format 1 holds, by batches of 50 images.

    Args:
        draw: Gives so many images, as that release drew them all at once.

    Returns:
        The images that were answered, and what each teacher has spent.
    """
    with questions.log.transaction() as database:
        if not database.execute("SELECT 1 FROM sqlite_master WHERE name = 'answers'").fetchone():
            return None, {}
        rows = database.execute("SELECT teacher, images, count, answers FROM answers").fetchall()
    budgets = [teacher.max_queries for teacher in pool if teacher.answers_only]
    counts = [min(own - audited * min(400, own // 5), useful, 50_000) for own in budgets]
    pixels = draw(max(2, *counts, min(6000, useful) * (len(budgets) < len(pool))))
    batches = {
        digest(pixels[start:stop]): torch.arange(start, stop)
        for count in set(counts)
        for start, stop in itertools.pairwise([*range(0, count, 50), count])
    }
    answered, spent = torch.zeros(len(pixels), dtype=torch.bool), Counter[int]()
    for name, key, count, answers in rows:
        spent[index := int(name.split()[0])] += count
        if answers and key in batches:
            questions.adopt(pool, index, pixels[batches[key]], safetensors.torch.load(answers)[""])
            answered[batches[key]] = True
    return pixels[answered], spent


def _without_names(images: Any) -> Any:
    if not (isinstance(images, dict) and isinstance(names := images.get("classes"), list)):
        return images
    return images | {"classes": len(names), "checksum_of_classes": checksum_of_names(names)}


def _from_format_4(description: dict[str, Any]) -> dict[str, Any]:
    changes = {
        key: _without_names(description[key]) for key in description.keys() & {"train", "val"}
    }
    config = description["config"]
    if description["method"] == "distill" and config.get("training_macs") is not None:
        changes["config"] = config | {"steps": None, "most_steps": config["steps"]}
    elif description["method"] == "distill":
        changes["config"] = {key: config[key] for key in config.keys() - {"training_macs"}}
    if isinstance(config.get("rosy"), dict):
        changes["config"] = config | {"rosy": _ROSY_BEFORE_5 | config["rosy"]}
    if description.get("robust") or description["method"] == "resistance":
        changes["detail_limits"] = None  # It was recorded, but not applied.
    return description | changes


def _from_format_3(description: dict[str, Any]) -> dict[str, Any]:
    config = {_RENAMED_IN_4.get(key, key): value for key, value in description["config"].items()}
    if description["method"] == "distill":
        config |= {"training_macs": None, "tasks_beside_shapes": None}
        if not config.pop("choose", True):
            config["large_macs"] = _NOTHING_IS_LARGE
    classes = (
        (description.get(part) or {}).get("classes") or []
        for part in ("train", "val")
        if part == "val" or "pool" not in description  # Recovered classes have no real names.
    )
    added: dict[str, Any] = {
        "config": config,
        "seen": sorted(frozenset().union(*map(marks_of_names, classes))),
    }
    attacked = config.get("attack") != "none" and config.get("robust_weight", 0) > 0
    added["robust"] = attacked and description["method"] in ("distill", "resistance")
    if description["method"] == "distill":
        given = any(source.get("source") == "given" for source in description.get("images", ()))
        added["preset"] = {"long": given} | (description.get("preset") or {})
    selector = description.get("selector")
    if isinstance(selector, dict) and selector.get("screened"):
        added["screening"] = None  # It was not stored, and every teacher had the whole guard.
    return {"trained": True} | description | added


def _from_format_2(description: dict[str, Any]) -> dict[str, Any]:
    if description["encoder"].get("arch") == "frozen":
        config = {k: v for k, v in description["config"].items() if k not in _IGNORED_BY_FROZEN}
        return description | {"config": config, "trained": False}
    config = _ADDED_IN_3.get(description["method"], {}) | description["config"]
    if description["method"] == "distill":
        config["recovery"] = {"patches": None} | config.get("recovery", {})
    return description | {"config": config}


def _from_format_1(description: dict[str, Any]) -> dict[str, Any]:
    config = _ADDED_IN_2.get(description["method"], {}) | _settings(description["config"])
    # Format 1 did not record the preset, but these two options can be told from the settings.
    preset = {}
    if isinstance(learner := config.get("learner"), dict):
        preset["learner"] = learner.get("kind")
        learner |= {"head_lr": None} if learner.get("kind") == "maml" else {}
    if isinstance(spec := config.get("encoder"), dict):
        spec["task_ways"] = None
    config["guard"] = False
    if description["method"] == "distill":
        preset["robust"] = bool(config.get("robust_weight"))
    encoder = _settings(description["encoder"])
    added = (
        {"images": [{"source": "recovered", "share": 1.0}]}
        if description["method"] == "distill"
        else {}
    )
    return description | {"config": config, "encoder": encoder, "preset": preset} | added


def _settings(stored: dict[str, Any], swappable: bool = False) -> dict[str, Any]:
    """Format 1 gave every part's class name as its "kind"."""
    result = {
        _RENAMED.get(key, key): (
            _settings(value, key in ("learner", "images")) if isinstance(value, dict) else value
        )
        for key, value in stored.items()
        if key != "kind"
    }
    kind = str(stored.get("kind"))
    return result | {"kind": _KINDS[kind]} if swappable and kind in _KINDS else result


def announce_corrections(stored: dict[str, Any]) -> None:
    """Say what a resumed run of format 1 does differently from the release that began it."""
    if stored["format"] > 1:
        return
    method, rewarded = stored["method"], stored.get("selector", {}).get("name") == "Rosy"
    if method == "dro" and rewarded:
        warnings.warn("DRO rewards ROSY from here on, which it did not at first", stacklevel=2)
    if method in ("teapot", "purer") and rewarded:
        warnings.warn("ROSY is rewarded at every step from here on, as in its paper", stacklevel=2)
    if method == "resistance" and "pool" in stored:
        warnings.warn(
            "the images that RESISTANCE recovers now follow its flip and precision settings",
            stacklevel=2,
        )
