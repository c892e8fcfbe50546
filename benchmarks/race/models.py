"""The folders that both trainers load: one set of weights, one processor and one tool-capable template."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from benchmarks.race.report import progress
from benchmarks.race.workloads import CALL, CELLS, PIXELS, QWEN_SHAPES, RULES, SMOLLM, SMOLVLM, observation
from worldloop.runs.files import atomically

_QWEN_TOKENS = ["<|im_end|>", "<|im_start|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
_QWEN_IDS = ["vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id"]


def prepare(name: str, root: Path, device: str = "cpu") -> Path:
    folder = root / name.rpartition("/")[2]
    if not folder.exists():
        transformers.logging.disable_progress_bar()
        model, processor, image = _random_qwen(name, device) if name in QWEN_SHAPES else _published(name)
        tokenizer = getattr(processor, "tokenizer", processor)
        template = (Path(__file__).parent / "template.jinja").read_text(encoding="utf-8")
        template = template.replace("IMAGE", image).replace("END", tokenizer.eos_token)
        processor.chat_template = tokenizer.chat_template = template
        model.generation_config.eos_token_id = tokenizer.eos_token_id
        progress(f"writing {folder}")
        root.mkdir(parents=True, exist_ok=True)
        with atomically(folder) as partial:
            model.save_pretrained(partial)
            processor.save_pretrained(partial)
    return folder


def _published(name: str) -> tuple[Any, Any, str]:
    if name == SMOLLM:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, use_kernels=False)
        return model, transformers.AutoTokenizer.from_pretrained(name), ""
    assert name == SMOLVLM
    size = {"longest_edge": PIXELS}
    processor = transformers.AutoProcessor.from_pretrained(
        name, do_image_splitting=False, size=size, max_image_size=size, image_seq_len=(PIXELS // 64) ** 2
    )
    return transformers.AutoModelForImageTextToText.from_pretrained(name, use_kernels=False), processor, "<image>"


def _random_qwen(name: str, device: str) -> tuple[Any, Any, str]:
    text, vision = QWEN_SHAPES[name]
    tokenizer, frequencies = _tokenizer(text["vocab_size"]), text["hidden_size"] // 16 // 2
    sections = [frequencies // 4, frequencies * 3 // 8, frequencies * 3 // 8]
    config = transformers.Qwen2_5_VLConfig(
        text_config={
            **text,
            "num_attention_heads": 16,
            "num_key_value_heads": 2,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": sections},
            "bos_token_id": None,
            "eos_token_id": tokenizer.eos_token_id,
        },
        vision_config={**vision, "out_hidden_size": text["hidden_size"]},
        tie_word_embeddings=True,
        **dict(zip(_QWEN_IDS, tokenizer.convert_tokens_to_ids(_QWEN_TOKENS[2:]), strict=True)),
    )
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    processor = transformers.Qwen2_5_VLProcessor(
        transformers.Qwen2VLImageProcessor(), tokenizer, transformers.Qwen2VLVideoProcessor()
    )
    return model, processor, "<|vision_start|><|image_pad|><|vision_end|>"


def _tokenizer(size: int) -> Any:
    """A token for each of the workloads' words, and then fillers, so that nothing has to be downloaded."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    corpus = [RULES, CALL, " ".join(("", *CELLS)), "user\nassistant\nsystem", str(observation(False, 0, 0, 0))]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(
        corpus, trainers.BpeTrainer(special_tokens=_QWEN_TOKENS, initial_alphabet=alphabet, show_progress=False)
    )
    saved = json.loads(tokenizer.to_str())
    vocabulary = saved["model"]["vocab"]
    vocabulary |= {f"filler{index}": index for index in range(len(vocabulary), size)}
    tokenizer = Tokenizer.from_str(json.dumps(saved))
    end = _QWEN_TOKENS[0]
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=end, pad_token=end)
