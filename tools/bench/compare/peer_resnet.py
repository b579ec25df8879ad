"""Trains a ResNet that Rondo saved in torchvision, as Rondo does, and prints one JSON line.

It uses the fused AdamW, and clips at 1. Its images are normalised before the clock starts.
"""

import argparse
import json
import struct
import time
from pathlib import Path
from typing import Any

import torch
import torchvision
from safetensors.torch import load_file


def read_idx(file: Path) -> Any:
    data = bytearray(file.read_bytes())
    shape = struct.unpack_from(f">{data[3]}I", data, 4)
    return torch.frombuffer(data, dtype=torch.uint8, offset=4 + 4 * len(shape)).view(shape)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--data", type=Path, required=True, help="a folder of IDX files")
    for flag in ("--batch-size", "--warmup", "--steps", "--threads"):
        parser.add_argument(flag, type=int, required=True)
    parser.add_argument("--lr", type=float, required=True)
    parser.add_argument("--channels-last", action="store_true")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    torch.set_num_threads(options.threads)
    layout = torch.channels_last if options.channels_last else torch.contiguous_format
    config = json.loads((options.model / "config.json").read_text())
    model = torchvision.models.get_model(config["architecture"], num_classes=config["num_classes"])
    model.load_state_dict(load_file(options.model / "model.safetensors"))
    model.to(memory_format=layout)
    mean, std = (torch.tensor(config["pretrained_cfg"][k]).view(3, 1, 1) for k in ("mean", "std"))
    images = (read_idx(options.data / "train-images-idx3-ubyte")[:, None] / 255 - mean) / std
    images = images.contiguous(memory_format=layout)
    labels = read_idx(options.data / "train-labels-idx1-ubyte").long()
    groups = [
        {"params": [p for p in model.parameters() if p.ndim >= 2], "weight_decay": 0.01},
        {"params": [p for p in model.parameters() if p.ndim < 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=options.lr, fused=True)

    times, losses, norms = [time.perf_counter()], [], []
    for step in range(options.warmup + options.steps):
        batch = slice(step * options.batch_size, (step + 1) * options.batch_size)
        loss = torch.nn.functional.cross_entropy(model(images[batch]), labels[batch])
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True).item())
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        times.append(time.perf_counter())
    rate = options.steps * options.batch_size / (times[-1] - times[options.warmup])
    print(json.dumps({"images_per_second": rate, "losses": losses, "grad_norms": norms}))


if __name__ == "__main__":
    main()
