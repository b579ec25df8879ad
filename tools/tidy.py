"""Runs clang-tidy for tools/lint, on the sources that it has not already found clean.

Nearly all of its time goes on the standard and third-party headers. So sources that are compiled
alike are first checked in batches, joined into one file. Those with findings there, or all of a
batch that does not compile, are checked again a file at a time.
"""

import argparse
import functools
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# The compiler's warnings are the build's business.
CLANG_TIDY = ["clang-tidy-14", "--quiet", "--extra-arg=-Wno-error"]

MOST_IN_A_BATCH = 24
OWN_INCLUDE = re.compile(r'^#include "(.+)"', re.MULTILINE)
STANDS_ALONE = re.compile(r"^(#include <hwy/|#define \w+$|int main|using jinja::)", re.MULTILINE)
UNNAMED_NAMESPACE = re.compile(r"^namespace \{$.*?^\}  // namespace$", re.MULTILINE | re.DOTALL)
# But for a namespace's alias, which may be repeated.
DECLARED_NAME = re.compile(
    r"^(?:class|struct|enum class) (\w+)"
    r"|^(?!namespace)[a-z\w][^(={\n]* (\w+)(?:\[\w*\])?(?:[({]| =)",
    re.MULTILINE,
)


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
        file = Path(entry["file"])
        is_joined = file.parent.name == "Unity"
        for source in OWN_INCLUDE.findall(file.read_text()) if is_joined else [str(file)]:
            commands[Path(source).resolve()] = Command(
                entry["directory"], [*arguments[:-1], source]
            )
    return commands


def output_of(arguments: list[str], directory: str | None = None) -> bytes:
    return subprocess.run(arguments, cwd=directory, capture_output=True, check=True).stdout


@functools.cache
def own_headers(file: Path) -> frozenset[Path]:
    """The project's files that it includes directly, under any condition."""
    places = (
        ROOT / name.removeprefix("rondo/") if name.startswith("rondo/") else file.parent / name
        for name in OWN_INCLUDE.findall(file.read_text())
    )
    return frozenset(place for place in places if place.is_file())


@functools.cache
def tools_and_checks(compiler: str) -> bytes:
    version = output_of([*CLANG_TIDY, "--version"]).split(b"Host CPU")[0]
    return version + output_of([compiler, "--version"]) + (ROOT / ".clang-tidy").read_bytes()


def fingerprint(source: Path, command: Command) -> str:
    """A hash of what the findings depend on, but for libraries' headers. Any clone has the same."""
    files: set[Path] = set()
    new = {source.resolve()}
    while new:
        files |= new
        new = {header for file in new for header in own_headers(file)} - files
    parts = [
        tools_and_checks(command.arguments[0]),
        "\0".join(CLANG_TIDY + command.arguments).encode(),
        *(file.read_bytes() for file in sorted(files)),
    ]
    return hashlib.sha256(b"\0".join(parts).replace(os.fsencode(ROOT) + b"/", b"")).hexdigest()


@dataclass
class Batch:
    """Sources with the same flags, whose private names do not clash."""

    command: Command
    sources: list[Path]
    names: set[str]
    is_open: bool
    # Some of them have their own, which the others do not mind.
    definitions: set[str]


def definitions_in(command: Command) -> set[str]:
    return {word for word in command.arguments if word.startswith("-DRONDO_")}


def make_batches(sources: list[Path], commands: dict[Path, Command]) -> list[Batch]:
    batches: list[Batch] = []
    for source in sources:
        text = source.read_text()
        private = "".join(UNNAMED_NAMESPACE.findall(text))
        names = {type_name or other for type_name, other in DECLARED_NAME.findall(private)}
        own = commands[source.resolve()]
        definitions = definitions_in(own)
        flags = [word for word in own.arguments[:-1] if word not in definitions]  # less the source
        command = Command(own.directory, flags)
        mixes = not STANDS_ALONE.search(text)
        for batch in batches:
            fits = len(batch.sources) < MOST_IN_A_BATCH and names.isdisjoint(batch.names)
            if mixes and batch.is_open and batch.command == command and fits:
                batch.sources.append(source)
                batch.names |= names
                batch.definitions |= definitions
                break
        else:
            batches.append(Batch(command, [source], names, mixes, definitions))
    return sorted(batches, key=lambda batch: -len(batch.sources))


def suspects_when_joined(batch: Batch, build: Path) -> set[Path]:
    owners: list[Path] = []  # of each line
    with tempfile.NamedTemporaryFile("w", suffix=".cpp", dir=build) as joined:
        for source in batch.sources:
            text = source.read_text()
            macros = re.findall(r"^#define (\w+)", text, re.MULTILINE)
            joined.write(text + "".join(f"#undef {name}\n" for name in macros))
            owners += [source] * (text.count("\n") + len(macros))
        joined.flush()
        config = f"--config-file={ROOT / '.clang-tidy'}"
        flags = [*batch.command.arguments[1:], *batch.definitions]
        flags += [f"-iquote{source.resolve().parent}" for source in batch.sources]
        arguments = [*CLANG_TIDY, config, joined.name, "--", *flags]
        run = subprocess.run(arguments, cwd=batch.command.directory, capture_output=True)
    if run.returncode == 0:
        return set()
    errors = re.findall(r"^(.*):(\d+):\d+: error: (.*)", run.stdout.decode(), re.MULTILINE)
    if errors and all(
        file == joined.name and "clang-diagnostic" not in text for file, _, text in errors
    ):
        return {owners[int(line) - 1] for _, line, _ in errors}
    print(f"clang-tidy: checking a batch singly, after {errors[:1]}", flush=True)
    return set(batch.sources)


def check(
    batch: Batch, build: Path, commands: dict[Path, Command], stamps: dict[Path, Path]
) -> list[str]:
    """The findings, one entry for each source that has any."""
    suspects = suspects_when_joined(batch, build) if len(batch.sources) > 1 else set(batch.sources)
    findings = []
    for source in batch.sources:
        if source in suspects:
            flags = [*batch.command.arguments[1:], *definitions_in(commands[source.resolve()])]
            arguments = [*CLANG_TIDY, str(source.resolve()), "--", *flags]
            run = subprocess.run(arguments, cwd=batch.command.directory, capture_output=True)
            if run.returncode != 0:
                findings.append(f"{source}:\n" + (run.stdout + run.stderr).decode(errors="replace"))
                continue
        stamps[source].touch()
    return findings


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
    sources = [
        s for s in sources if not {"mpi", "parquet"} & set(s.parts) or s.resolve() in commands
    ]
    if skipped := len(options.sources) - len(sources):
        print(f"clang-tidy: skipped {skipped} files that need CUDA or Arrow")
    options.cache.mkdir(parents=True, exist_ok=True)

    build: Path = options.build.resolve()

    built = [source for source in sources if source.resolve() in commands]
    findings = [
        f"{source}: no CMake target builds it\n" for source in sources if source not in built
    ]
    stamps = {s: options.cache / fingerprint(s, commands[s.resolve()]) for s in built}
    unknown = [source for source, stamp in stamps.items() if not stamp.exists()]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        batches = make_batches(unknown, commands)
        for more in pool.map(lambda batch: check(batch, build, commands, stamps), batches):
            findings += more
    print("".join(findings), end="")
    print(
        f"clang-tidy: {len(sources)} files, {len(stamps) - len(unknown)} already known to be "
        f"clean, {len(findings)} with findings"
    )
    return int(bool(findings))


if __name__ == "__main__":
    sys.exit(main())
