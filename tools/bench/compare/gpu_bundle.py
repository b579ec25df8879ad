"""Packs a build, its libraries, the fixtures and RoundPipe into one file that Python runs."""

import argparse
import hashlib
import json
import re
import shutil
import sys
import tempfile
import time
import zipapp
from pathlib import Path

from contest import HERE, ContestError, run
from gpu_correctness import SUITES

ROOT = HERE.parents[2]
MOST_BYTES = 56 * 2**20  # leaves room for the checkout, where 64 MiB may travel
PROGRAMS = ("rondo", "bench_kernels", *(f"test_{suite}" for suite in SUITES))
REFERENCE_MODELS = ("qwen3", "qwen2", "llama", "resnet")
# With what it needs beside PyTorch and transformers. requirements.txt has the versions.
ROUNDPIPE = ("roundpipe", "beartype", "py-cpuinfo", "ninja")

NVIDIA = re.compile(r"lib(cuda|cublas|cudnn|nccl|nv)")
CUDNN = "libcudnn.so.9"  # the first convolution loads it, so ldd does not list it
GLIBC = re.compile(r"ld-linux|lib(c|m|dl|rt|pthread|resolv)\.so")


def check_suites(programs: Path) -> None:
    for program in sorted(programs.glob("test_*")):
        listed = run([program, "--gtest_list_tests", "--gtest_filter=*cuda*"]).output
        if ("\n  " in listed) != (program.name in PROGRAMS):
            raise ContestError(f"mend SUITES in gpu_correctness.py: it is wrong about {program}")


def copy_programs(programs: Path, tree: Path) -> set[str]:
    """Returns the NVIDIA libraries that they need, which are too large to travel."""
    for folder in ("bin", "lib", "glibc"):
        (tree / folder).mkdir()
    libraries = set()
    for name in PROGRAMS:
        run(["strip", "-o", tree / "bin" / name, programs / name])
        listing = run(["ldd", programs / name], {"LD_PRELOAD": ""}).output
        libraries |= {Path(path) for path in re.findall(r"(/.+) \(0x", listing)}
    for library in libraries:
        if not NVIDIA.match(library.name):
            shutil.copy(library, tree / ("glibc" if GLIBC.match(library.name) else "lib"))
    return {library.name for library in libraries if NVIDIA.match(library.name)} | {CUDNN}


def install_roundpipe(site: Path) -> None:
    flags = ["--target", site, "--no-deps", "--no-compile", "--only-binary", ":all:"]
    flags += ["--constraint", HERE / "requirements.txt"]
    try:
        run([sys.executable, "-m", "pip", "install", *flags, *ROUNDPIPE])
    except ContestError as error:
        raise ContestError(f"{error}\nTo bundle without RoundPipe, set RONDO_PEERS=OFF.") from None


def commit() -> str:
    try:
        return run(["git", "-C", ROOT, "describe", "--always", "--dirty"]).output.strip()
    except (ContestError, OSError):
        return "an unknown commit"


def gather(options: argparse.Namespace, tree: Path) -> None:
    check_suites(options.programs)
    nvidia = copy_programs(options.programs, tree)
    (tree / "check").mkdir()
    for script in HERE.glob("*.py"):
        shutil.copy(script, tree / "check")
    shutil.move(tree / "check/gpu_unpack.py", tree / "__main__.py")
    shutil.copytree(ROOT / "tests/fixtures", tree / "fixtures")
    shared = ROOT.parent / "shared"
    for name in REFERENCE_MODELS:
        # File by file, since the folders' own modes may be read-only.
        for file in filter(Path.is_file, (shared / "reference" / name).rglob("*")):
            copy = tree / "shared" / file.relative_to(shared)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
    if not options.no_peers:
        install_roundpipe(tree / "site")
    digest = hashlib.sha256()
    for file in sorted([*tree.glob("bin/*"), *tree.glob("check/*"), *tree.glob("site/*/RECORD")]):
        digest.update(file.read_bytes())
    build = {
        "id": digest.hexdigest()[:16],
        "commit": commit(),
        "date": time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime()),
        "nvidia": sorted(nvidia),
    }
    (tree / "build.json").write_text(json.dumps(build))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", type=Path, help="a build's bin/")
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--no-peers", action="store_true", help="needs no network")
    options = parser.parse_args()
    try:
        with tempfile.TemporaryDirectory() as tree:
            gather(options, Path(tree))
            zipapp.create_archive(tree, options.bundle, "/usr/bin/env python3", compressed=True)
    except (ContestError, OSError) as error:
        sys.exit(f"cannot make the bundle: {error}")
    size = options.bundle.stat().st_size
    print(f"{options.bundle}: {size / 2**20:.1f} MiB", file=sys.stderr)
    if size > MOST_BYTES:
        sys.exit(f"That is over {MOST_BYTES >> 20} MiB. Name one architecture in CUDAARCHS.")


if __name__ == "__main__":
    main()
