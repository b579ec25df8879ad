"""Trains a model in PyTorch with transformers, as Rondo does by default, and prints one JSON line.

It uses SDPA, the fused AdamW, no key-value cache, and clips at 1.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, DataCollatorWithFlattening

Row = dict[str, list[int]]

IGNORED = -100


def load_model(options: argparse.Namespace) -> Any:
    """With fp32 weights whatever --dtype, since Rondo's master weights are fp32 too."""
    settings = {"dtype": torch.float32, "attn_implementation": "sdpa"}
    if options.experts:
        settings["experts_implementation"] = options.experts
    if any(options.model.glob("*.safetensors")):
        model = AutoModelForCausalLM.from_pretrained(options.model, **settings).to(options.device)
    else:
        with torch.device(options.device):
            config = AutoConfig.from_pretrained(options.model)
            model = AutoModelForCausalLM.from_config(config, **settings)
    if options.checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if options.adapter:
        from peft import PeftModel  # only here, as a GPU's machine may lack it

        model = PeftModel.from_pretrained(model, options.adapter, is_trainable=True)
    return model.train()


def load_rows(options: argparse.Namespace, vocab_size: int) -> list[Row]:
    if options.data:
        with options.data.open(encoding="utf-8") as lines:
            return [json.loads(line) for line in lines]
    ids = torch.randint(vocab_size, (options.batch_size, options.max_length)).tolist()
    return [{"input_ids": row, "labels": row} for row in ids] * (options.warmup + options.steps)


def pad(rows: list[Row]) -> dict[str, Any]:
    """To the longest. Rows of one length get no mask, so that SDPA takes its causal kernel."""
    lengths = torch.tensor([len(row["input_ids"]) for row in rows])
    longest = int(lengths.max())
    batch = {
        key: torch.tensor([row[key] + [filler] * (longest - len(row[key])) for row in rows])
        for key, filler in (("input_ids", 0), ("labels", IGNORED))
    }
    if lengths.min() < longest:
        batch["attention_mask"] = (torch.arange(longest) < lengths[:, None]).long()
    return batch


def train_step(model: Any, optimizer: Any, rows: list[Row], options: argparse.Namespace) -> float:
    labels = sum(label != IGNORED for row in rows for label in row["labels"][1:])
    collate = DataCollatorWithFlattening() if options.padding_free else pad
    share = options.micro_batch_rows or len(rows)
    total = torch.zeros((), device=options.device)
    for first in range(0, len(rows), share):
        batch = {k: v.to(options.device) for k, v in collate(rows[first : first + share]).items()}
        with torch.autocast(options.device, torch.bfloat16, enabled=options.dtype == "bf16"):
            loss = model(**batch, num_items_in_batch=labels, use_cache=False).loss
        loss.backward()
        total += loss.detach()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
    optimizer.step()
    optimizer.zero_grad()
    return float(total)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, required=True, help="with no weights, random ones")
    parser.add_argument("--data", type=Path, help="rows of input_ids and labels, else random ones")
    parser.add_argument("--max-length", type=int, default=512, help="of random rows")
    parser.add_argument("--batch-size", type=int, required=True)
    parser.add_argument("--micro-batch-rows", type=int)
    parser.add_argument("--warmup", type=int, default=1)
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--lr", type=float, default=2e-5)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--dtype", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--adapter", type=Path, help="a PEFT folder to train further")
    parser.add_argument("--experts", help="one of transformers' implementations of them")
    parser.add_argument("--checkpointing", action="store_true")
    parser.add_argument("--padding-free", action="store_true")
    parser.add_argument("--compile", action="store_true", help="each block, with torch.compile")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    model = load_model(options)
    rows = load_rows(options, model.config.vocab_size)
    if options.compile:
        lengths_vary = len({len(row["input_ids"]) for row in rows}) > 1
        for block in model.get_decoder().layers:
            block.compile(dynamic=lengths_vary)
    trained = [p for p in model.parameters() if p.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim >= 2], "weight_decay": 0.01},
        {"params": [p for p in trained if p.ndim < 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=options.lr, fused=True)
    batches = [
        rows[step * options.batch_size : (step + 1) * options.batch_size]
        for step in range(options.warmup + options.steps)
    ]
    times, losses = [time.time()], []
    for batch in batches:
        losses.append(train_step(model, optimizer, batch, options))
        times.append(time.time())
    tokens = sum(len(row["input_ids"]) for batch in batches[options.warmup :] for row in batch)
    figures = {
        "tokens_per_second": tokens and tokens / (times[-1] - times[options.warmup]),
        "losses": losses,
        "first_step_began": times[0],
        "first_step_ended": times[1],
    }
    if options.device == "cuda":
        figures["device_bytes"] = torch.cuda.max_memory_allocated()
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
