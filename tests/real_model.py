"""Fine-tunes a real model in Rondo and in transformers on the CPU, in fp32, and compares the two.

It takes minutes and a download, so it is not part of tools/test. It needs the packages in
tests/fixtures/requirements.txt. The exit status is 1 if a comparison fails.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

Row = dict[str, Any]

RONDO = Path(__file__).resolve().parents[1] / "build/bin/rondo"
BATCH_SIZE = 8
HELD_OUT = 32
LR = 1e-4
TOLERANCE = 1e-4


def rondo(*arguments: object) -> list[Row]:
    done = subprocess.run(
        [RONDO, *map(str, arguments)], check=True, stdout=subprocess.PIPE, text=True
    )
    return [json.loads(line) for line in done.stdout.splitlines()]


def read_lines(path: Path) -> list[Row]:
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def mean_loss(model: Any, rows: list[Row]) -> float:
    """A row at a time, so with no padding. Runs backward too, where gradients are enabled."""
    count = sum(label != -100 for row in rows for label in row["labels"][1:])
    total = 0.0
    for row in rows:
        tensors = {key: torch.tensor([values]) for key, values in row.items()}
        loss = model(**tensors, num_items_in_batch=count, use_cache=False).loss
        if loss.requires_grad:
            loss.backward()
        total += loss.item()
    return total


def train_in_pytorch(name: str, rows: list[Row]) -> tuple[list[Row], float]:
    """Returns each step's figures, and the seconds that all took."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()
    groups = [
        {"params": [p for p in model.parameters() if p.ndim >= 2], "weight_decay": 0.01},
        {"params": [p for p in model.parameters() if p.ndim < 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=LR, fused=True)
    steps = []
    started = time.perf_counter()
    for first in range(0, len(rows), BATCH_SIZE):
        loss = mean_loss(model, rows[first : first + BATCH_SIZE])
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()
        optimizer.step()
        optimizer.zero_grad()
        steps.append({"loss": loss, "grad_norm": norm})
    return steps, time.perf_counter() - started


def compare(name: str, data: Path, steps: int, scratch: Path) -> dict[str, bool]:
    rows = rondo("tokenize", "--model", name, "--data", data)
    tokenizer = AutoTokenizer.from_pretrained(name)
    ids = [tokenizer.apply_chat_template(row["messages"])["input_ids"] for row in read_lines(data)]

    training, held_out = rows[:-HELD_OUT][: steps * BATCH_SIZE], rows[-HELD_OUT:]
    for file, part in (("train", training), ("held_out", held_out)):
        (scratch / file).write_text("".join(json.dumps(row) + "\n" for row in part))
    flags = f"--devices cpu --batch-size {BATCH_SIZE} --lr {LR} --schedule constant --no-shuffle"
    [result] = rondo(
        *("train", "--model", name, "--data", scratch / "train", "--out", scratch / "run"),
        *("--eval-data", scratch / "held_out", "--save-dtype", "fp32", "--json", *flags.split()),
    )
    ours = [line for line in read_lines(scratch / "run/metrics.jsonl") if "loss" in line]
    theirs, their_seconds = train_in_pytorch(name, training)
    with torch.no_grad():
        exported = mean_loss(AutoModelForCausalLM.from_pretrained(result["model"]), held_out)

    for mine, other in zip(ours, theirs, strict=True):
        figures = (f"{key} {mine[key]:.7f} and {other[key]:.7f}" for key in other)
        print(f"step {mine['step']}:", ", ".join(figures))
    print(f"held-out loss: {result['initial_eval_loss']:.7f} to {result['eval_loss']:.7f}")
    print(f"the export's, in transformers: {exported:.7f}")
    our_seconds = sum(line["tokens"] / line["tokens_per_second"] for line in ours)
    rates = (f"{result['tokens'] / seconds:.0f}" for seconds in (our_seconds, their_seconds))
    print("tokens/s:", " and ".join(rates))
    return {
        "token ids": [row["input_ids"] for row in rows] == ids,
        "losses": all(
            abs(mine["loss"] - other["loss"]) < TOLERANCE
            for mine, other in zip(ours, theirs, strict=True)
        ),
        "learning": result["eval_loss"] < result["initial_eval_loss"],
        "export": abs(exported - result["eval_loss"]) < TOLERANCE,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder or a hub id")
    parser.add_argument("data", type=Path, help=f"conversations; the last {HELD_OUT} are held out")
    parser.add_argument("--steps", type=int, default=6)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        checks = compare(arguments.model, arguments.data, arguments.steps, Path(scratch))
    for check, passed in checks.items():
        print(f"{check}: {'ok' if passed else 'FAILED'}")
    sys.exit(0 if all(checks.values()) else 1)


if __name__ == "__main__":
    main()
