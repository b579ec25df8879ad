"""Training ResNet-18 on the CPU in fp32, beside torchvision's, from the same weights and images."""

import json
import math
import random
import shutil
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from contest import Entrant, Figures, Row, alternate, median, peer, ratio, run, run_json
from setting import Setting
from training import check_same_losses

RATE = "images_per_second"
LR = 1e-3
# Fashion-MNIST's.
SIDE, CLASSES = 28, 10


@dataclass(frozen=True)
class Work:
    model: Path
    # A folder of IDX files.
    data: Path
    batch_size: int
    steps: int
    warmup: int


def write_random_idx(folder: Path, count: int) -> Path:
    folder.mkdir(exist_ok=True)
    draw = random.Random(0)
    images = struct.pack(">4I", 0x803, count, SIDE, SIDE) + draw.randbytes(count * SIDE * SIDE)
    labels = struct.pack(">2I", 0x801, count) + bytes(i % CLASSES for i in range(count))
    (folder / "train-images-idx3-ubyte").write_bytes(images)
    (folder / "train-labels-idx1-ubyte").write_bytes(labels)
    return folder


def first_step(loss: float, grad_norm: float) -> list[float]:
    """What the sides must agree on: the loss, and the gradient's norm as a ratio.

    Later losses will not do. Rounding flips a few ReLUs, and Adam's first update magnifies that,
    so PyTorch's own second loss is 1e-3 from its value in fp64.
    """
    return [loss, math.log(grad_norm)]


def classify_in_rondo(setting: Setting, work: Work) -> Figures:
    """One more step is run, so that the last measured one too has another queued behind it."""
    out = setting.scratch / "run"
    shutil.rmtree(out, ignore_errors=True)
    count = work.warmup + work.steps
    run(
        setting.rondo(
            *("train", "--model", work.model, "--data", work.data, "--out", out, "--lr", LR),
            *("--batch-size", work.batch_size, "--steps", count + 1, "--devices", "cpu"),
            *("--schedule", "constant", "--no-shuffle"),
        )
    )
    steps = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    measured = steps[work.warmup : count]
    seconds = sum(step["images"] / step[RATE] for step in measured)
    return {
        RATE: sum(step["images"] for step in measured) / seconds,
        "losses": first_step(steps[0]["loss"], steps[0]["grad_norm"]),
    }


def classify_in_pytorch(setting: Setting, work: Work, *flags: object) -> Figures:
    command = peer(
        *("peer_resnet.py", "--model", work.model, "--data", work.data, "--lr", LR),
        *("--batch-size", work.batch_size, "--warmup", work.warmup, "--steps", work.steps),
        *("--threads", setting.threads, *flags),
    )
    figures = run_json(command, setting.peer_env)
    return figures | {"losses": first_step(figures["losses"][0], figures["grad_norms"][0])}


def compare_resnet(setting: Setting) -> Iterator[Row]:
    batch_size, steps, warmup = (32, 1, 1) if setting.rehearsal else (128, 10, 4)
    data = write_random_idx(setting.scratch / "idx", batch_size * (warmup + steps + 1))
    first = setting.scratch / "first"
    run(
        setting.rondo(
            *("train", "--model", "resnet18", "--data", data, "--out", first, "--overwrite"),
            *("--devices", "cpu", "--steps", 1, "--lr", 0),
        )
    )
    work = Work(first / "model", data, batch_size, steps, warmup)
    entrants: dict[str, Entrant] = {
        "Rondo": partial(classify_in_rondo, setting, work),
        "PyTorch": partial(classify_in_pytorch, setting, work),
        "PyTorch, channels last": partial(classify_in_pytorch, setting, work, "--channels-last"),
    }
    results = alternate(entrants, setting.rounds)
    check_same_losses(results)

    title = f"ResNet-18, {batch_size} images of {SIDE} × {SIDE}"
    rates = {name: f"{median(results, name, RATE):.0f} images/s" for name in entrants}
    for name in list(entrants)[1:]:
        spread = ratio(results, "Rondo", name, RATE)
        yield Row(title, rates["Rondo"], name, rates[name], spread, at_least=0.9)
