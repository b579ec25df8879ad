"""usage: llama_cpp.py RONDO LLAMA_BIN MODEL...

Exports each model to GGUF, serves that with llama.cpp on this machine, and compares its prompt's
tokens, its greedy answer and its reason for stopping with `rondo generate`'s. llama.cpp rounds
activations to a matrix's type, which can turn a near tie, so it first widens the file to fp32.
"""

import json
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

PROMPTS = [
    "What is 12 + 30?",
    "Name a café's drink, and stop.",
    "Tom has 3 boxes of 4 pens. How many pens?",
]
MOST_TOKENS = 96
LOCAL = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def output_of(*arguments: object) -> str:
    return subprocess.run(
        list(map(str, arguments)), stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def post(url: str, body: Any) -> Any:
    with LOCAL.open(url, json.dumps(body).encode()) as response:
        return json.load(response)


@contextmanager
def serving(program: str, file: Path) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} --jinja -c 512 -np 1 -ctk f32 -ctv f32 -fa off -lv 1"
    with subprocess.Popen([program, "-m", file, *flags.split()]) as server:
        try:
            url = f"http://127.0.0.1:{port}"
            while server.poll() is None:
                try:
                    LOCAL.open(f"{url}/health").close()
                    break
                except OSError:
                    time.sleep(0.2)
            yield url
        finally:
            server.terminate()


def agrees(rondo: str, model: str, url: str, prompt: str) -> bool:
    flags = [
        "--chat",
        "--prompt",
        prompt,
        "--temperature",
        0,
        "--repetition-penalty",
        1,
        "--max-new-tokens",
        MOST_TOKENS,
    ]
    ours = json.loads(output_of(rondo, "generate", "--model", model, *flags, "--json"))
    text = post(f"{url}/apply-template", {"messages": [{"role": "user", "content": prompt}]})[
        "prompt"
    ]
    theirs = post(
        f"{url}/completion",
        {"prompt": text, "temperature": 0, "n_predict": MOST_TOKENS, "return_tokens": True},
    )
    pairs = zip(ours["ids"], theirs["tokens"], strict=False)
    same = next(
        (i for i, (a, b) in enumerate(pairs) if a != b),
        min(len(ours["ids"]), len(theirs["tokens"])),
    )
    print(
        f"  prompt: {ours['prompt_tokens']} and {theirs['tokens_evaluated']} tokens; "
        f"answer: {same} of {len(ours['ids'])} equal; "
        f"ends: {ours['finish_reason']} and {theirs['stop_type']}"
    )
    stops_alike = (ours["finish_reason"] == "stop") == (theirs["stop_type"] == "eos")
    return stops_alike and ours["ids"] == theirs["tokens"]


def main() -> int:
    rondo, programs, *models = sys.argv[1:]
    results = []
    for model in models:
        with tempfile.TemporaryDirectory() as scratch:
            file, wide = Path(scratch, "bf16.gguf"), Path(scratch, "fp32.gguf")
            output_of(rondo, "export", "--model", model, "--gguf", file)
            subprocess.run(
                [f"{programs}/llama-quantize", file, wide, "F32"], capture_output=True, check=True
            )
            print(model)
            with serving(f"{programs}/llama-server", wide) as url:
                results += [agrees(rondo, model, url, prompt) for prompt in PROMPTS]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
