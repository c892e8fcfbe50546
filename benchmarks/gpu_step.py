"""Times steps of `vagen-full` on a GPU, with random weights in the shape of Qwen2.5-VL-3B. It downloads nothing.

python -m benchmarks.gpu_step FOLDER model.lora.rank=16

The tokenizer has one token for each byte, so the instructions are longer than the real model's, and random weights
seldom end a reply, so nearly every one has the full 200 tokens.
"""

import argparse
import json
import tempfile
from pathlib import Path

import torch
import transformers

import worldloop
from tests.tiny_models import qwen_processor, qwen_token_ids
from worldloop.runs.folder import RunFolder

VOCABULARY = 151_936


def save_3b_shape(folder: Path) -> None:
    processor = qwen_processor(transformers.Qwen2_5_VLProcessor, 14, pixels=(56 * 56, 1024 * 1024))
    processor.tokenizer.add_tokens([f"⟨{index}⟩" for index in range(VOCABULARY - len(processor.tokenizer))])
    text = {
        "vocab_size": VOCABULARY,
        "hidden_size": 2048,
        "intermediate_size": 11008,
        "num_hidden_layers": 36,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]},
        "bos_token_id": None,
        "eos_token_id": processor.tokenizer.eos_token_id,
    }
    vision = {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16, "out_hidden_size": 2048}
    config = transformers.Qwen2_5_VLConfig(
        text_config=text, vision_config=vision, tie_word_embeddings=True, **qwen_token_ids(processor.tokenizer)
    )
    with torch.device("cuda"):
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)


class Measured(Exception):
    """Ends the run before it writes tens of gigabytes of random weights."""


class StopAfter(worldloop.Watcher):
    def __init__(self, steps: int) -> None:
        self.steps = steps

    def row(self, row: dict[str, object]) -> None:
        if row["kind"] == "train" and row["step"] == self.steps:
            raise Measured


def measure(model: Path, overrides: list[str], steps: int) -> dict[str, object]:
    if not model.exists():
        save_3b_shape(model)
    quiet = ["evaluation.episodes=1", "evaluation.greedy=false", "agent.max_context=8192"]
    recipe = worldloop.load_recipe("vagen-full", [f"model.name={model}", *quiet, *overrides])
    torch.cuda.reset_peak_memory_stats()
    with tempfile.TemporaryDirectory() as out:
        try:
            worldloop.train(recipe, out, watcher=StopAfter(steps))
        except Measured:
            rows = [row for row in RunFolder(Path(out)).metrics() if row["kind"] == "train"]
    figures = ("episodes", "reply_tokens", "sample_seconds", "learn_seconds", "parity_gap", "parity_gap_mean")
    return {
        "card": torch.cuda.get_device_name(),
        "peak_gib": torch.cuda.max_memory_allocated() / 2**30,
        "steps": [{name: row[name] for name in figures} for row in rows],
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="where the random model is kept (7.5 GB)")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--steps", type=int, default=1)
    arguments = parser.parse_args()
    print(json.dumps(measure(arguments.model, arguments.overrides, arguments.steps)))
