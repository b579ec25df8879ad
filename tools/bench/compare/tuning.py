"""A mixture and a Qwen3.5 beside transformers, and LoRA beside PEFT, as in training.py."""

from collections.abc import Iterator
from functools import partial

from contest import Entrant, Row, run
from setting import Setting
from training import race, random_work, rondo_flags, speed_row, train_in_pytorch, train_in_rondo


def compare_mixture(setting: Setting) -> Iterator[Row]:
    shape = "tiny-MoE" if setting.rehearsal else "Qwen3-MoE-140M"
    work = random_work(setting, shape, 4, 512, 2)
    peers = {f"transformers, {way}": way for way in ("grouped_mm", "eager")}
    entrants: dict[str, Entrant] = {"Rondo": partial(train_in_rondo, setting, work)}
    for name, way in peers.items():
        entrants[name] = partial(train_in_pytorch, setting, work, "--experts", way)
    results = race(setting, entrants)
    for name in peers:
        yield speed_row(results, f"{shape}, 4 × 512 tokens", "Rondo", name, 1.3)


def compare_deltanets(setting: Setting) -> Iterator[Row]:
    shape = "tiny-3.5" if setting.rehearsal else "Qwen3.5-50M"
    work = random_work(setting, shape, 4, 512, 2)
    entrants: dict[str, Entrant] = {
        "Rondo": partial(train_in_rondo, setting, work),
        "transformers": partial(train_in_pytorch, setting, work),
    }
    title = f"{shape}, 4 × 512 tokens"
    yield speed_row(race(setting, entrants), title, "Rondo", "transformers", 1.5)


def compare_lora(setting: Setting) -> Iterator[Row]:
    shape = "tiny" if setting.rehearsal else "Qwen3-40M"
    work = random_work(setting, shape, 4, 512, 3)
    # Both sides go on from one adapter, so that their losses can be compared.
    out = setting.scratch / "first-step"
    run(setting.rondo("train", *rondo_flags(work), "--lora-rank", 16, "--steps", 1, "--out", out))
    flags = ("--adapter", out / "adapter")
    entrants: dict[str, Entrant] = {
        "Rondo": partial(train_in_rondo, setting, work, *flags),
        "PEFT": partial(train_in_pytorch, setting, work, *flags),
    }
    title = f"{shape}, LoRA of rank 16, 4 × 512 tokens"
    yield speed_row(race(setting, entrants), title, "Rondo", "PEFT", 1.2)
