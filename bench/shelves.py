"""Frozen features from a shelf of fine-tunes of one backbone, with no data, beside the backbone's.

Each model is tuned here on five training classes, and kept in --out.
"""

import argparse
import copy
from pathlib import Path

import peft
import timm
import torch
import torch.nn.functional as F
from measure import machine, publish, table
from torch import nn

import rdfml_ext as rx
from rdfml_ext.nn.augment import shift_and_flip
from rdfml_ext.nn.cost import blank_image, counting_macs
from rdfml_ext.ops._backend import retain_freed_memory

WAYS, STEPS, BATCH = 5, 50, 20


def tuned(backbone: nn.Module, task: rx.ImageSet, size: int, lora: bool, file: Path) -> nn.Module:
    model, facts = copy.deepcopy(backbone), backbone.pretrained_cfg
    model.reset_classifier(WAYS)
    nn.init.zeros_(model.get_classifier().weight)  # Fifty steps would not outgrow a random start.
    if lora:
        peft.inject_adapter_in_model(peft.LoraConfig(r=4, target_modules=["qkv"]), model)
        model.get_classifier().requires_grad_(True)
    if not file.exists():
        mean, std = (torch.tensor(facts[key]).view(3, 1, 1) for key in ("mean", "std"))
        images, rng = task.load(torch.arange(len(task)), size), torch.Generator().manual_seed(0)
        update = rx.Updater(model, rx.Optimisation("adam", 2e-3 if lora else 1e-3), STEPS)
        fused = rx.nn.fuse(model.train())
        for step in range(STEPS):
            rows = torch.randint(len(task), (BATCH,), generator=rng)
            logits = fused((shift_and_flip(images[rows], rng, True) - mean) / std)
            update(F.cross_entropy(logits, task.targets[rows]), step)
        file.parent.mkdir(parents=True, exist_ok=True)
        torch.save(model.state_dict(), file)
    model.load_state_dict(torch.load(file))
    return model.eval()


def shelf(name: str, train: rx.ImageSet, models: int, size: int, out: Path) -> list[rx.Teacher]:
    """Give the backbone, and then its fine-tunes. A transformer gets LoRA adapters."""
    torch.manual_seed(0)
    lora = name.startswith("vit")
    backbone = timm.create_model(name, pretrained=True, **({"img_size": size} if lora else {}))
    order = torch.randperm(len(train.classes)).repeat(models * WAYS)[: models * WAYS]
    tunes = [
        tuned(backbone, train.subset(classes.tolist(), 30), size, lora, out / f"{number}.pt")
        for number, classes in enumerate(order.split(WAYS))
    ]
    facts = {key: backbone.pretrained_cfg[key] for key in ("mean", "std")}
    return [rx.Teacher(model, input_size=size, **facts) for model in (backbone, *tunes)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder that is split already")
    parser.add_argument("--backbone", default="mobilenetv3_small_100.lamb_in1k", help="of timm")
    parser.add_argument("--models", type=int, default=20)
    parser.add_argument("--size", type=int, default=128)
    parser.add_argument("--part", default="test")
    parser.add_argument("--out", type=Path, default=Path("runs/bench"))
    arguments = parser.parse_args()
    retain_freed_memory()
    data = rx.load_dataset(arguments.data)
    name = f"shelf-{arguments.data.name}-{arguments.backbone}"
    teachers = shelf(
        arguments.backbone, data.train, arguments.models, arguments.size, arguments.out / name
    )
    scored = data[arguments.part]
    scored, rows = scored.subset(range(len(scored.classes)), 30), []
    pools = {"backbone": teachers[:1], "shelf": teachers, "shelf without it": teachers[1:]}
    for title, members in pools.items():
        encoder = rx.FrozenFeatures(rx.ModelPool(members)).fit()
        with counting_macs() as macs:
            encoder(blank_image(encoder.input_size, torch.device("cpu")))
            row = {"pool": title, "million multiply-adds": f"{macs() / 1e6:.1f}"}
        scores = (rx.evaluate(encoder, scored, shots=k, episodes=2000).mean for k in (1, 5))
        rows.append(row | {"accuracy": " / ".join(f"{score:.1f}" for score in scores)})
    publish(arguments.out, name, machine(torch.device("cpu")), rows, table(rows))


if __name__ == "__main__":
    main()
