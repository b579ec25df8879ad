"""The models' config.json files, so that no comparison needs a download."""

import json
from pathlib import Path
from typing import Any

Config = dict[str, Any]


def qwen3(
    hidden: int, blocks: int, heads: int, intermediate: int, **others: int | bool | str
) -> Config:
    return {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "hidden_size": hidden,
        "num_hidden_layers": blocks,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "intermediate_size": intermediate,
        "vocab_size": 151936,
        "max_position_embeddings": 40960,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1_000_000,
        "hidden_act": "silu",
        "initializer_range": 0.02,
        "tie_word_embeddings": True,
        "torch_dtype": "bfloat16",
        **others,
    }


def experts(count: int, per_token: int, width: int) -> Config:
    return {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "num_experts": count,
        "num_experts_per_tok": per_token,
        "moe_intermediate_size": width,
        "norm_topk_prob": True,
    }


def deltanets(key_heads: int, value_heads: int, size: int) -> Config:
    return {
        "architectures": ["Qwen3_5ForCausalLM"],
        "model_type": "qwen3_5_text",
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": size,
        "linear_value_head_dim": size,
    }


SHAPES: dict[str, Config] = {
    "tiny": qwen3(64, 2, 2, 128, num_key_value_heads=1, head_dim=64, vocab_size=512),
    "Qwen3-40M": qwen3(512, 10, 8, 1536, num_key_value_heads=4, head_dim=64, vocab_size=16384),
    "tiny-MoE": qwen3(64, 2, 2, 128, num_key_value_heads=1, vocab_size=512) | experts(4, 2, 32),
    "Qwen3-MoE-140M": qwen3(512, 10, 8, 1536, num_key_value_heads=4, head_dim=64, vocab_size=16384)
    | experts(32, 4, 256),
    "tiny-3.5": qwen3(64, 4, 2, 128, num_key_value_heads=1, vocab_size=512) | deltanets(1, 2, 16),
    "Qwen3.5-50M": qwen3(512, 8, 4, 1792, num_key_value_heads=1, head_dim=256, vocab_size=16384)
    | deltanets(8, 8, 128),
    "Qwen3-0.6B": qwen3(1024, 28, 16, 3072),
    "Qwen3-1.7B": qwen3(2048, 28, 16, 6144),
    "Qwen3-4B": qwen3(2560, 36, 32, 9728),
}


def write_config(name: str, parent: Path, **changes: int) -> Path:
    """Returns the model's folder."""
    folder = parent / "-".join([name, *map(str, changes.values())])
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps({**SHAPES[name], **changes}, indent=1))
    return folder
