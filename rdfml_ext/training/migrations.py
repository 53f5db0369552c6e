"""All that earlier formats need, to be read as the current one. Files are left as they are."""

from collections.abc import Iterator, Mapping
from typing import Any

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
# The `paper` preset of pre-training took these from the paper's text, and not from its code.
_PRETRAINING_BY_THE_TEXT = {"lr": 1e-3, "batch": 64, "precision": "auto"}
# Before format 3, a frozen run listed these settings of training, though it ignored them.
_IGNORED_BY_FROZEN = ("steps", "validate_every", "precision", "encoder")


def migrate(description: dict[str, Any]) -> dict[str, Any]:
    """A `run.json`. Its "format" stays the file's own."""
    if description["format"] < 2:
        description = _from_format_1(description)
    return _from_format_2(description) if description["format"] < 3 else description


def migrate_pretraining(
    stored: Any, given: dict[str, Any], paper: dict[str, Any]
) -> dict[str, Any]:
    """The changes to `given` that let a pool go on as the earlier `paper` preset began it."""
    if not isinstance(stored, dict) or stored.get("schedule") != paper["schedule"]:
        return {}
    return {
        key: value
        for key, value in _PRETRAINING_BY_THE_TEXT.items()
        if stored.get(key) == value and given[key] == paper[key]
    }


def migrate_checkpoint(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Format 1 measured no calibration for the best weights."""
    best = checkpoint["best"]
    return {**checkpoint, "best": best and {"calibration": [], **best}}


def migrate_state(method: str, state: Mapping[str, Any]) -> dict[str, Any]:
    """A method's `state_dict`, which a user's own loop may have stored too."""
    added: dict[str, Any] = {"calibration": []}
    if method == "distill" and "panel" not in state:
        # In format 1 every labeller ran whole, and they counted the same.
        added["panel"] = dict.fromkeys(state["space"], (1.0, 0, None))
    return {**added, **state}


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


def corrections(stored: dict[str, Any], given: dict[str, Any]) -> Iterator[str]:
    """What a resumed run does differently from the release that began it."""
    if stored["format"] > 1:
        return
    if stored["method"] == "dro" and given["selector"]["name"] == "Rosy":
        yield "DRO rewards ROSY from here on, which it did not when this run began"
    if stored["method"] in ("teapot", "purer") and given["selector"]["name"] == "Rosy":
        yield "ROSY is rewarded at every step from here on, as in its paper"
    if stored["method"] == "resistance" and "pool" in given:
        yield "the images that RESISTANCE recovers now follow its flip and precision settings"
