"""Default distillation from one pool, whose teachers give their weights or only their answers."""

import argparse
import time
from pathlib import Path

import torch
from measure import machine, publish, table

import rdfml_ext as rx
from rdfml_ext.cli.options import assignments
from rdfml_ext.data.glyphs import draw_glyphs
from rdfml_ext.ops._backend import retain_freed_memory

FORMS = "weights", "probabilities", "top-class", "mixed"


def in_form(teacher: rx.Teacher, form: str, queries: int) -> rx.Teacher:
    if form == "weights":
        return teacher
    model = teacher.load()

    def predict(images: torch.Tensor) -> torch.Tensor:
        return model(images).softmax(1) if form == "probabilities" else model(images).argmax(1)

    return rx.Teacher.from_function(predict, input_size=teacher.input_size, max_queries=queries)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help='CIFAR-100, a split folder, or "glyphs"')
    parser.add_argument("--pool", type=Path, required=True)
    parser.add_argument("--form", choices=FORMS, default="weights", help="mixed is a third of each")
    parser.add_argument("--queries", type=int, default=6000)
    parser.add_argument("--select")
    parser.add_argument("--set", action="append", metavar="KEY=VALUE")
    parser.add_argument("--out", type=Path, default=Path("runs/bench"))
    arguments = parser.parse_args()
    retain_freed_memory()
    if arguments.data == "glyphs":
        data = rx.load_dataset(draw_glyphs(), "auto")
    else:
        split = "cifar-fs" if arguments.data.endswith(".npz") else None
        data = rx.load_dataset(arguments.data, split, image_size=32)
    forms = FORMS[:3] if arguments.form == "mixed" else (arguments.form,)
    pool = rx.ModelPool(
        in_form(teacher, forms[number % len(forms)], arguments.queries)
        for number, teacher in enumerate(rx.ModelPool.from_folder(arguments.pool))
    )
    config = rx.PoolDistillation.preset().replace(assignments(arguments.set))
    method = rx.PoolDistillation(pool, val=data.val, config=config, select=arguments.select)
    start, encoder = time.process_time(), method.fit()
    row = {"form": arguments.form, "seconds": f"{time.process_time() - start:.0f}"}
    for part in "val", "test":
        images = data[part].subset(range(len(data[part].classes)), 200)
        scores = (
            rx.evaluate(encoder, images, shots=k, episodes=2000, allow_seen=part == "val").mean
            for k in (1, 5)
        )
        row[part] = " / ".join(f"{score:.1f}" for score in scores)
    name = f"distillation-{arguments.pool.name}-{arguments.form}"
    publish(arguments.out, name, machine(method.device), [row], table([row]))


if __name__ == "__main__":
    main()
