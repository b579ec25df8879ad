"""Runs clang-tidy for tools/lint, on the sources that it has not already found clean."""

import argparse
import hashlib
import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

ROOT = Path(__file__).resolve().parent.parent
# The compiler's warnings are the build's business.
CLANG_TIDY = ["clang-tidy-14", "--quiet", "--extra-arg=-Wno-error"]

Outcome = Literal["clean", "cached", "failed"]


@dataclass
class Command:
    directory: str
    arguments: list[str]


def read_commands(build: Path) -> dict[Path, Command]:
    """How each source is compiled, less what does not change clang-tidy's findings."""
    commands = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        arguments = [word for word in shlex.split(entry["command"]) if word != "-Werror"]
        output = arguments.index("-o")
        del arguments[output : output + 2]
        commands[Path(entry["file"]).resolve()] = Command(entry["directory"], arguments)
    return commands


def output_of(arguments: list[str], directory: str | None = None) -> bytes:
    return subprocess.run(arguments, cwd=directory, capture_output=True, check=True).stdout


def fingerprint(source: Path, command: Command, build: Path) -> str:
    """A hash of all that the findings depend on, which is the same in any clone."""
    parts = [
        output_of([*CLANG_TIDY, "--version"]).split(b"Host CPU")[0],
        output_of([*CLANG_TIDY, "-p", str(build), "--dump-config", str(source)]),
        "\0".join(CLANG_TIDY + command.arguments).encode(),
        # With comments, for NOLINT, and with the definitions of macros, which are checked too.
        output_of([*command.arguments, "-E", "-C", "-dD"], command.directory),
    ]
    return hashlib.sha256(b"\0".join(parts).replace(os.fsencode(ROOT) + b"/", b"")).hexdigest()


def check(source: Path, command: Command | None, build: Path, cache: Path) -> tuple[Outcome, str]:
    if command is None:
        return "failed", f"{source}: no CMake target builds this file\n"
    try:
        stamp = cache / fingerprint(source, command, build)
    except subprocess.CalledProcessError as error:
        return "failed", error.stderr.decode(errors="replace")
    if stamp.exists():
        return "cached", ""
    result = subprocess.run([*CLANG_TIDY, "-p", str(build), str(source)], capture_output=True)
    if result.returncode != 0:
        return "failed", f"{source}:\n" + (result.stdout + result.stderr).decode(errors="replace")
    stamp.touch()
    return "clean", ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, required=True, help="has compile_commands.json")
    parser.add_argument("--cache", type=Path, required=True, help="where clean results are kept")
    parser.add_argument("--without-cuda", action="store_true", help="leave out cuda/ folders")
    parser.add_argument("sources", type=Path, nargs="+")
    options = parser.parse_args()

    commands = read_commands(options.build)
    sources: list[Path] = options.sources
    if options.without_cuda:
        sources = [source for source in sources if "cuda" not in source.parts]
        print(f"clang-tidy: skipped {len(options.sources) - len(sources)} files that need CUDA")
    options.cache.mkdir(parents=True, exist_ok=True)

    outcomes: list[Outcome] = []
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for outcome, findings in pool.map(
            lambda path: check(path, commands.get(path.resolve()), options.build, options.cache),
            sources,
        ):
            print(findings, end="", flush=True)
            outcomes.append(outcome)
    print(
        f"clang-tidy: {len(outcomes)} files, {outcomes.count('cached')} already known to be clean, "
        f"{outcomes.count('failed')} with findings"
    )
    return int("failed" in outcomes)


if __name__ == "__main__":
    sys.exit(main())
