"""usage: readers_test.py RONDO

Reads what Rondo writes for other programs with those programs' own readers: TensorBoard's, and
llama.cpp's for GGUF. They are in readers-requirements.txt.
"""

import json
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

FIXTURES = Path(__file__).resolve().parent / "fixtures"
RONDO = sys.argv.pop(1)


class InScratch(unittest.TestCase):
    def setUp(self) -> None:
        self.scratch = Path(tempfile.mkdtemp())
        self.addCleanup(shutil.rmtree, self.scratch)

    def rondo(self, *arguments: object, status: int = 0) -> str:
        run = subprocess.run([RONDO, *map(str, arguments)], capture_output=True, text=True)
        self.assertEqual(run.returncode, status, run.stderr)
        return run.stderr


class TensorBoard(InScratch):
    def train(self, *flags: object) -> None:
        model = FIXTURES / "models/qwen3_yarn"
        data = ["--data", model / "train.jsonl", "--eval-data", model / "train.jsonl"]
        run = ["--out", self.scratch / "run", "--devices", "cpu", "--batch-size", 2]
        self.rondo("train", "--model", model, *data, *run, "--save-every", 2, *flags)

        expected: dict[str, list[tuple[int, Any]]] = {}
        for line in map(json.loads, (self.scratch / "run/metrics.jsonl").read_text().splitlines()):
            for key in line.keys() - {"step"}:
                tag = "eval/loss" if key == "eval_loss" else f"train/{key}"
                expected.setdefault(tag, []).append((line["step"], np.float32(line[key])))
        events = EventAccumulator(str(self.scratch / "run")).Reload()
        tags = events.Tags()["scalars"]
        self.assertEqual(
            {t: [(e.step, e.value) for e in events.Scalars(t)] for t in tags}, expected
        )

    def test_has_the_metrics_of_a_run_that_went_back_or_started_over(self) -> None:
        self.train("--steps", 6)
        for step in (4, 6):
            shutil.rmtree(self.scratch / f"run/checkpoints/step-{step}")
        self.train("--steps", 5, "--resume", "--allow-changes", "--lr", 0.01)
        self.train("--steps", 3, "--overwrite")

    def test_gains_the_earlier_steps_of_a_run_that_had_no_events(self) -> None:
        self.train("--steps", 2)
        next((self.scratch / "run").glob("events.out.tfevents.*")).unlink()
        self.train("--steps", 3, "--resume")


def read_header(file: Path) -> tuple[dict[str, Any], bytes]:
    stored = file.read_bytes()
    end = 8 + int.from_bytes(stored[:8], "little")
    return {k: v for k, v in json.loads(stored[8:end]).items() if k != "__metadata__"}, stored[end:]


def read_bf16(folder: Path) -> dict[str, Any]:
    tensors = {}
    for header, data in map(read_header, folder.glob("model*.safetensors")):
        for name, entry in header.items():
            bits = np.frombuffer(data[slice(*entry["data_offsets"])], np.uint16).astype(np.uint32)
            tensors[name] = (bits << 16).view(np.float32).reshape(entry["shape"])
    return tensors


def write_bf16(file: Path, tensors: dict[str, Any]) -> None:
    header, data = {}, b""
    for name, tensor in tensors.items():
        offsets = [len(data), len(data) + 2 * tensor.size]
        header[name] = {"dtype": "BF16", "shape": tensor.shape, "data_offsets": offsets}
        data += (tensor.view(np.uint32) >> 16).astype(np.uint16).tobytes()
    text = json.dumps(header).encode()
    file.write_bytes(len(text).to_bytes(8, "little") + text + data)


class Gguf(InScratch):
    def export(self, model: Path, *flags: str) -> Any:
        file = self.scratch / "m.gguf"
        self.rondo("export", "--model", model, "--gguf", file, "--overwrite", *flags)
        return gguf.GGUFReader(file)

    def check(self, reader: Any, architecture: Any, expected: dict[str, Any]) -> None:
        self.assertEqual(
            reader.fields["general.architecture"].contents(), gguf.MODEL_ARCH_NAMES[architecture]
        )
        names = gguf.get_tensor_name_map(architecture, 3)
        wanted = {names.get_name(name, (".weight", ".bias")): t for name, t in expected.items()}
        found = {t.name: t for t in reader.tensors if t.name != "rope_freqs.weight"}
        self.assertEqual(found.keys(), wanted.keys())
        for name, tensor in found.items():
            encoded = gguf.quantize(wanted[name], tensor.tensor_type)
            np.testing.assert_array_equal(tensor.data, encoded, name)

    def test_has_qwens_tensors_in_bf16_and_as_llama_cpp_quantises_them(self) -> None:
        for name, architecture in (
            ("qwen3_yarn", gguf.MODEL_ARCH.QWEN3),
            ("qwen2_linear", gguf.MODEL_ARCH.QWEN2),
        ):
            for kind in ("bf16", "q8_0"):
                reader = self.export(FIXTURES / "models" / name, "--gguf-type", kind)
                self.check(reader, architecture, read_bf16(FIXTURES / "models" / name))
                for tensor in reader.tensors:
                    suits = kind == "q8_0" and tensor.shape[0] % 32 == 0
                    wanted = "F32" if len(tensor.shape) == 1 else "Q8_0" if suits else "BF16"
                    self.assertEqual(tensor.tensor_type.name, wanted)

    def test_pairs_llamas_rotated_rows(self) -> None:
        for name, size in (("models/llama_bias", 32), ("families/mistral", 16)):
            expected = read_bf16(FIXTURES / name)
            for key, t in expected.items():
                if "q_proj" in key or "k_proj" in key:
                    expected[key] = (
                        t.reshape(-1, 2, size // 2, *t.shape[1:]).swapaxes(1, 2).reshape(t.shape)
                    )
            self.check(self.export(FIXTURES / name), gguf.MODEL_ARCH.LLAMA, expected)

    def test_stacks_the_experts(self) -> None:
        model = shutil.copytree(FIXTURES / "families/qwen3_mixed", self.scratch / "model")
        self.assertIn(
            "dense blocks",
            self.rondo("export", "--model", model, "--gguf", model / "m.gguf", status=2),
        )
        change = {"num_hidden_layers": 1, "mlp_only_layers": [], "norm_topk_prob": True}
        (model / "config.json").write_text(
            json.dumps(json.loads((model / "config.json").read_text()) | change)
        )
        tensors = {n: t for n, t in read_bf16(model).items() if ".1." not in n and ".2." not in n}
        write_bf16(model / "model.safetensors", tensors)
        experts = "model.layers.0.mlp.experts."
        gate, up = np.split(tensors.pop(experts + "gate_up_proj"), 2, axis=1)
        parts = {"gate": gate, "up": up, "down": tensors.pop(experts + "down_proj")}
        tensors |= {f"{experts}{part}_proj.weight": stack for part, stack in parts.items()}
        self.check(self.export(model), gguf.MODEL_ARCH.QWEN3MOE, tensors)

    def test_has_the_tokenizer_the_template_and_the_stop_tokens(self) -> None:
        for model in (FIXTURES / "models/qwen2_linear", FIXTURES / "hybrids/qwen3_5"):
            fields = {name: field.contents() for name, field in self.export(model).fields.items()}
            tokenizer = json.loads((model / "tokenizer.json").read_text())
            tokens = fields["tokenizer.ggml.tokens"]
            ids = tokenizer["model"]["vocab"] | {
                t["content"]: t["id"] for t in tokenizer["added_tokens"]
            }
            self.assertEqual({text: tokens.index(text) for text in ids}, ids)
            self.assertEqual(
                fields["tokenizer.ggml.merges"], [" ".join(m) for m in tokenizer["model"]["merges"]]
            )
            self.assertEqual(tokens[fields["tokenizer.ggml.eos_token_id"]], "<|im_end|>")
            settings = json.loads((model / "tokenizer_config.json").read_text())
            self.assertEqual(fields["tokenizer.chat_template"], settings["chat_template"])
            modelfile = (self.scratch / "Modelfile").read_text()
            for part in (
                'FROM "./m.gguf"\n',
                'PARAMETER stop "<|im_end|>"\n',
                "<|im_start|>assistant\n",
            ):
                self.assertIn(part, modelfile)

    def test_replaces_nothing_unasked(self) -> None:
        (self.scratch / "Modelfile").write_text("mine")
        model, file = FIXTURES / "families/yi", self.scratch / "m.gguf"
        self.export(model)
        self.assertEqual((self.scratch / "Modelfile").read_text(), "mine")
        self.assertIn("m.gguf", (self.scratch / "m.Modelfile").read_text())
        self.assertIn(
            "--overwrite", self.rondo("export", "--model", model, "--gguf", file, status=2)
        )
        other = ["--model", FIXTURES / "families/gpt_oss_idle", "--gguf", file, "--overwrite"]
        before = file.read_bytes()
        self.assertIn("gpt_oss", self.rondo("export", *other, status=2))
        self.assertEqual(file.read_bytes(), before)


if __name__ == "__main__":
    unittest.main()
