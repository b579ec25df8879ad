"""A bundle's __main__.py: unpacks it beside itself, and makes its programs run on this machine."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import time
import zipfile
from pathlib import Path


def unpack(bundle: Path) -> Path:
    """Always to one place, so that PyTorch compiles RoundPipe's optimizer only once."""
    tree = bundle.parent / f"{bundle.stem}.files"
    stamp = tree / "unpacked"
    with zipfile.ZipFile(bundle) as archive:
        build = archive.read("build.json")
        if not stamp.exists() or stamp.read_bytes() != build:
            shutil.rmtree(tree, ignore_errors=True)
            archive.extractall(tree)
            for pattern in ("bin/*", "glibc/ld-*", "site/bin/*"):
                for program in tree.glob(pattern):
                    program.chmod(0o755)
            stamp.write_bytes(build)
    return tree


def nvidia_folders(libraries: list[str]) -> list[Path]:
    """A toolkit's, else those of PyTorch's wheels. The loader's own folders come after these."""
    toolkits = [Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))]
    toolkits += sorted(Path("/usr/local").glob("cuda-*"), reverse=True)
    folders = [toolkit / name for toolkit in toolkits for name in ("lib64", "lib")]
    folders += [folder for entry in sys.path for folder in Path(entry).glob("nvidia/*/lib")]
    found = (next((f for f in folders if (f / name).exists()), None) for name in libraries)
    return list(dict.fromkeys(folder for folder in found if folder))


def write_launchers(tree: Path, with_glibc: bool) -> None:
    """Only Rondo's programs see its libraries: an older libstdc++ would break PyTorch."""
    libraries = json.loads((tree / "build.json").read_text())["nvidia"]
    path = shlex.quote(os.pathsep.join(map(str, [tree / "lib", *nvidia_folders(libraries)])))
    loader = ""
    if with_glibc:
        glibc = shlex.quote(str(tree / "glibc"))
        loader = f'{glibc}/ld-linux* --library-path {glibc}:"$LD_LIBRARY_PATH" --argv0 "$0"'
    (tree / "programs").mkdir(exist_ok=True)
    for program in (tree / "bin").iterdir():
        launcher = tree / "programs" / program.name
        launcher.write_text(
            "#!/bin/sh\n"
            f'export LD_LIBRARY_PATH={path}"${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}"\n'
            f'exec $RONDO_LAUNCHER {loader} {shlex.quote(str(program))} "$@"\n'
        )
        launcher.chmod(0o755)


def make_runnable(tree: Path) -> None:
    """The system's glibc is what its driver was tested with. The bundle's serves if that is old."""
    for with_glibc in (False, True):
        write_launchers(tree, with_glibc)
        tries = [[str(program), "--help"] for program in (tree / "programs").iterdir()]
        results = (subprocess.run(words, capture_output=True, text=True) for words in tries)
        failure = next((result for result in results if result.returncode != 0), None)
        if failure is None:
            return
        cause = failure.stderr.strip() or f"status {failure.returncode}"
    sys.exit(
        f"gpu-check: the bundle's programs do not start here: {cause}\n"
        "They need the CUDA libraries of the major version that built them. "
        "Set CUDA_HOME if those are in an unusual place."
    )


def main() -> None:
    os.environ["RONDO_CHECK_STARTED"] = str(time.monotonic())  # unpacking counts in the budget
    if sys.hexversion < 0x030A0000:
        sys.exit("gpu-check: this needs Python 3.10 or later")
    try:
        tree = unpack(Path(sys.argv[0]).resolve())
        make_runnable(tree)
    except OSError as error:
        sys.exit(f"gpu-check: {error}. Put the bundle in a folder that can hold programs.")
    for variable, folder in (("PATH", "site/bin"), ("PYTHONPATH", "site")):
        entries = [str(tree / folder), os.environ.get(variable)]
        os.environ[variable] = os.pathsep.join(filter(None, entries))
    os.environ["RONDO_FIXTURES_DIR"] = str(tree / "fixtures")
    os.environ["RONDO_SHARED_DIR"] = str(tree / "shared")
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.execv(sys.executable, [sys.executable, str(tree / "check/gpu_check.py"), *sys.argv[1:]])


if __name__ == "__main__":
    main()
