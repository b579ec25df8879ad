"""Runs Rondo and its peers in alternation, and prints their ratios as a Markdown table.

The status is 1 if a comparison fails or misses its target. docs/performance.md has the method.
"""

import argparse
import importlib.metadata
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from traceback import format_exc

from classifying import compare_resnet
from contest import HERE, ContestError, Row, run_json, table
from gpu_targets import TARGETS, compare_on_gpu
from optimizer import compare_optimizer
from scaling import compare_scaling
from setting import Setting
from startup import compare_startup
from tokenizing import compare_tokenizing
from training import compare_conversations, compare_full_rows
from tuning import compare_deltanets, compare_lora, compare_mixture

ROOT = HERE.parents[2]
# In processors. PyTorch's threads spin as they wait, so load slows it far more than Rondo.
MOST_LOAD = 0.1
CASES: dict[str, Callable[[Setting], Iterator[Row]]] = {
    "adamw": compare_optimizer,
    "small": partial(compare_full_rows, shape="Qwen3-40M", rows=4, steps=2),
    "large": partial(compare_full_rows, shape="Qwen3-0.6B", rows=2, steps=1),
    "chat": compare_conversations,
    "moe": compare_mixture,
    "lora": compare_lora,
    "qwen3.5": compare_deltanets,
    "resnet": compare_resnet,
    "tokenize": compare_tokenizing,
    "startup": compare_startup,
    "scaling": compare_scaling,
}
CPU_CASES = list(CASES)
CASES |= {f"gpu-{part}": partial(compare_on_gpu, part=part) for part in TARGETS}


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tools/compare", description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}; by default the CPU's")
    add("--rounds", type=positive, default=3)
    add("--threads", type=positive, default=len(os.sched_getaffinity(0)))
    add("--chat-model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a folder or hub id")
    add("--conversations", type=Path, default=ROOT.parent / "shared/data/messages.jsonl")
    add("--tokenizer", type=Path, help="a tokenizer.json, in place of the chat model's")
    add("--compile", action="store_true", help="PyTorch compiles each block, in its warm-up")
    add("--rehearsal", action="store_true", help="tiny work, whose figures mean nothing")
    add("--programs", type=Path, default=ROOT / "build/bin", help="where Rondo's programs are")
    add("--check-flags", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    for case in options.cases:
        if case not in CASES:
            parser.error(f"there is no case {case}. Choose from {', '.join(CASES)}.")
    if not options.check_flags and not (options.programs / "rondo").is_file():
        parser.error(f"--programs: there is no rondo in {options.programs}")
    if options.tokenizer and not options.tokenizer.is_file():
        parser.error(f"--tokenizer: {options.tokenizer} is not a file")
    return options


def describe(setting: Setting) -> str:
    machine = run_json(setting.rondo("doctor", "--devices", "cpu", "--json"))
    wanted = {"torch", "transformers", "peft", "tokenizers", "deepspeed", "roundpipe"}
    found = {
        f"{p.name} {p.version}" for p in importlib.metadata.distributions() if p.name in wanted
    }
    return (
        f"{machine['processor']}, {machine['simd']}, {setting.threads} threads; "
        f"{', '.join(sorted(found))}; {setting.rounds} rounds."
    )


def others_seconds() -> float:
    """The processor time that all but this script and its children have taken so far."""
    user, nice, system = map(int, Path("/proc/stat").read_text().split()[1:4])
    return (user + nice + system) / os.sysconf("SC_CLK_TCK") - sum(os.times()[:4])


def run_case(setting: Setting, case: str) -> tuple[list[Row], str | None]:
    """Returns its rows, and why it failed if it did."""
    print(f"comparing: {case}", file=sys.stderr)
    began, others_before = time.monotonic(), others_seconds()
    try:
        rows = list(CASES[case](setting))
    except Exception as error:  # the other cases' figures took long, and must not be lost
        print(error if isinstance(error, ContestError) else format_exc(), file=sys.stderr)
        return [], str(error).partition("\n")[0]
    busy = (others_seconds() - others_before) / (time.monotonic() - began)
    left_idle = (os.cpu_count() or 1) - setting.threads
    unjudged = [replace(row, at_least=None, at_most=None) for row in rows]
    if setting.rehearsal:
        return unjudged, None
    if busy > left_idle + MOST_LOAD:
        return unjudged, f"other programs took {busy:.2f} processors. Use an idle machine."
    return rows, None


def main() -> None:
    options = vars(parse_options())
    if options.pop("check_flags"):
        return
    cases = options.pop("cases") or CPU_CASES
    rows: list[Row] = []
    failures: list[str] = []
    with tempfile.TemporaryDirectory(prefix="rondo-compare-") as scratch:
        setting = Setting(scratch=Path(scratch), **options)
        heading = describe(setting)
        for case in cases:
            found, failure = run_case(setting, case)
            rows += found
            if failure is not None:
                failures.append(f"FAILED: {case}: {failure}")
            if found and case != cases[-1]:
                print(table(found), file=sys.stderr)
    if setting.rehearsal:
        heading += " A REHEARSAL: the figures mean nothing."
    print(heading, "", table(rows), *failures, sep="\n")
    sys.exit(bool(failures) or any(row.missed for row in rows))


if __name__ == "__main__":
    main()
