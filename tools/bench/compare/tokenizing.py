"""The whole `rondo tokenize` command, beside the encoding alone in Hugging Face's tokenizers."""

import importlib.util
import json
import shutil
import subprocess
import time
import zlib
from array import array
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from contest import ContestError, Figures, Row, alternate, median, peer, ratio, run, run_json
from setting import Setting, write_lines
from shapes import write_config
from training import chat_model

ROW_CHARACTERS = 4000


def python_sources(most_bytes: int) -> Iterator[str]:
    """The peers' own code and prose: real text that is at hand, and is not one sample repeated."""
    for package in ("torch", "transformers"):
        spec = importlib.util.find_spec(package)
        assert spec and spec.origin
        for path in sorted(Path(spec.origin).parent.rglob("*.py")):
            text = path.read_text(encoding="utf-8")
            for first in range(0, len(text), ROW_CHARACTERS):
                yield (row := text[first : first + ROW_CHARACTERS])
                if (most_bytes := most_bytes - len(row.encode())) <= 0:
                    return
    raise ContestError("the peers' sources are too small to be the text")


def tokenizer_folder(setting: Setting) -> Path:
    folder = write_config("tiny", setting.scratch / "tokenizer", vocab_size=2**20)
    file = setting.tokenizer
    if file is None:
        saved = setting.scratch / "saved-tokenizer"
        run(peer("peer_prepare.py", "tokenizer", chat_model(setting), saved))
        file = saved / "tokenizer.json"
    shutil.copyfile(file, folder / "tokenizer.json")
    # Rondo ends each row with this, and it is left out of the checksum.
    added = json.loads(file.read_text(encoding="utf-8")).get("added_tokens")
    if not added:
        raise ContestError(f"{file} has no added token to end a row with. Use another tokenizer.")
    last = added[-1]["content"]
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": last}))
    return folder


def tokenize_in_rondo(setting: Setting, folder: Path, data: Path) -> Figures:
    command = setting.rondo("tokenize", "--model", folder, "--data", data, "--max-length", 40960)
    command += ["--data-cache", "off"]
    with (setting.scratch / "ids.jsonl").open("w+") as ids:
        began = time.perf_counter()
        status = subprocess.run(list(map(str, command)), stdout=ids).returncode
        seconds = time.perf_counter() - began
        if status != 0:
            raise ContestError(f"status {status} from rondo tokenize")
        ids.seek(0)
        checksum = 0
        for line in ids:
            checksum = zlib.crc32(array("i", json.loads(line)["input_ids"][:-1]), checksum)
    return {"seconds": seconds, "checksum": checksum}


def compare_tokenizing(setting: Setting) -> Iterator[Row]:
    megabytes = 1 if setting.rehearsal else 50
    folder = tokenizer_folder(setting)
    data = setting.scratch / "text.jsonl"
    write_lines(data, ({"text": text} for text in python_sources(megabytes * 10**6)))
    theirs = peer("peer_tokenize.py", folder / "tokenizer.json", data)
    entrants = {
        "Rondo": partial(tokenize_in_rondo, setting, folder, data),
        "tokenizers": partial(run_json, theirs, setting.peer_env),
    }
    results = alternate(entrants, setting.rounds)
    if len({figures["checksum"] for rounds in results.values() for figures in rounds}) > 1:
        raise ContestError("Rondo's token ids differ from those of tokenizers")
    rates = [f"{megabytes / median(results, name, 'seconds'):.1f} MB/s" for name in entrants]
    spread = ratio(results, "tokenizers", "Rondo", "seconds")
    yield Row(f"Tokenising {megabytes} MB", rates[0], "tokenizers", rates[1], spread, at_least=1)
