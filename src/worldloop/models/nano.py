"""`nano`: a stock model, small enough to train from scratch on a CPU.

It is a LLaVA, with a SigLIP tower and a Llama decoder. For video or audio, it is Qwen2.5-Omni's text-writing part.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from worldloop.clips import Audio, Video
from worldloop.episode import Clip, Media, Observation
from worldloop.errors import UsageError
from worldloop.models.renderer import template_text
from worldloop.recipes.schema import NanoSettings

_INDUCTION_CONFIG: dict[str, Any] = {
    "attention_bias": True,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
}
"""The biases aim a head at a fixed distance, and the slow rotations leave room to match content at any distance."""

_LOOKS_BACK = 3
_MATCHING_HEADS = 2
_SHARPNESS = (7.0, 5.0, 5.0, 3.0)  # of the fastest rotations
_SLOW = 2e-3  # radians for each token
_SPECIAL_TOKENS = ["<|end|>", "<|system|>", "<|user|>", "<|assistant|>", "<image>"]
_LEAD = r"[\s,;:.()]*"
# A key with the punctuation around it, a tool's name, and the end of an object.
_JSON = r'"?[\]}]*(?:, )?[\[{]*"[a-z_]+": ["\[]?|(?<=")[a-z]+(?:_[a-z]+)+|"[\]}]+|\]?\}+'
# What leads a long number stands apart, so that an id is the same tokens wherever it is.
_BEFORE_ID = r"[\s,;:.()]+(?=\d{3})"
_BEFORE_NUMBER = r"[\s,;:.()]+(?=-?\d)"
_MARKUP = r"\.?\n?\*\*[A-Za-z ]+:\*\*(?:\n```[a-z]*)?\s?|\n```|### "  # a world model's labels and fences
_WORDS = rf"{_LEAD}(?:[A-Za-z][a-z]+(?: [A-Za-z][a-z]*)*|[^\s,;:.()<])|{_LEAD}"
_MOST_PIECES = 768
_LONGEST_PIECE = 200  # characters
_HEAD_SIZE = 32
_VISION_WIDTH = 64
_MEL_BINS = 32
_OMNI_TOKENS = {
    **{f"{kind}_token": f"<{kind}>" for kind in ("image", "video", "audio")},
    **{f"{kind}_{end}_token": f"<|{kind}_{end}|>" for kind in ("vision", "audio") for end in ("bos", "eos")},
}


@torch.no_grad()
def plant_induction_heads(decoder: Any, output: Any) -> None:
    """The residual stream is cut into slots of a head's size: the token, and then each of the three before it."""
    size, frequencies = decoder.config.head_dim, decoder.rotary_emb.inv_freq
    slots, identity = [slice(size * at, size * (at + 1)) for at in range(_LOOKS_BACK + 1)], torch.eye(size)
    codes = torch.nn.functional.normalize(torch.randn(len(output.weight), size), dim=1) * size**0.5
    decoder.embed_tokens.weight.zero_()[:, slots[0]] = codes
    output.weight.mul_(0.3)[:, slots[0]] = 0.1 * codes
    for layer in decoder.layers:  # so that the rest starts quiet
        layer.mlp.down_proj.weight.mul_(0.1)
        layer.self_attn.o_proj.weight.mul_(0.1)

    first = decoder.layers[0].self_attn
    sharpness = torch.nn.functional.pad(torch.tensor(_SHARPNESS), (0, len(frequencies) - len(_SHARPNESS)))
    for distance, head in enumerate(slots[1:], start=1):
        first.q_proj.weight[head] *= 0.1
        first.k_proj.weight[head] *= 0.1
        angles = frequencies * distance
        first.q_proj.bias[head] = torch.cat([sharpness * angles.cos(), -sharpness * angles.sin()])
        first.k_proj.bias[head] = torch.cat([sharpness, 0 * sharpness])
        first.v_proj.weight[head].zero_()[:, slots[0]] = 0.5 * identity
        first.o_proj.weight[:, head].zero_()[head] = identity

    slow, span = (frequencies.repeat(2) < _SLOW)[:, None], _LOOKS_BACK * size
    for attention in (layer.self_attn for layer in decoder.layers[1:]):
        for head in slots[:_MATCHING_HEADS]:
            # A query is the last three tokens, and a key the three before its own.
            digest = 2 * span**-0.5 * torch.randn(size, span) * slow
            attention.q_proj.weight[head].zero_()[:, :span] = digest
            attention.k_proj.weight[head].zero_()[:, size : size + span] = digest
            attention.v_proj.weight[head].zero_()[:, slots[0]] = 0.5 * identity
            attention.o_proj.weight[slots[0], head] = 0.5 * identity


def nano_tokenizer(corpus: Iterable[str], split_numbers: bool = False) -> Any:
    """Bytes, plus the corpus's most common phrases and words, so that replies are short and any text encodes."""
    phrase = rf"(?:</?[a-z_]+>)+|{_MARKUP}|{_JSON}|{_BEFORE_NUMBER if split_numbers else _BEFORE_ID}|{_WORDS}"
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    counts: Counter[str] = Counter()
    for text, count in Counter(corpus).items():
        for piece in re.findall(phrase, text) + re.findall(r" ?[A-Za-z]+|</?[a-z_]+>", text):
            counts[piece] += count
    common = [
        to_bytes.pre_tokenize_str(piece)[0][0]
        for piece, n in counts.most_common(_MOST_PIECES)
        if 0 < len(piece) <= _LONGEST_PIECE and n > 1
    ]
    pieces = dict.fromkeys([*sorted(pre_tokenizers.ByteLevel.alphabet()), *sorted(common)])
    # With equal scores, the unigram model takes the fewest pieces.
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces]))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(phrase), "isolated"), to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(_SPECIAL_TOKENS)
    end = _SPECIAL_TOKENS[0]
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=end, pad_token=end)


def build_nano(folder: Path, corpus: Sequence[Observation], settings: NanoSettings, seed: int) -> None:
    """Saves an untrained model, which then loads as any other does. `corpus` shapes its tokenizer and processor."""
    transformers.logging.disable_progress_bar()
    tokenizer = nano_tokenizer((sample.text for sample in corpus), settings.split_numbers)
    media = [one for sample in corpus for one in sample.media]
    build = _omni if any(isinstance(one, Clip) for one in media) else _llava
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model, processor = build(tokenizer, media, settings)
        if settings.copying:
            plant_induction_heads(model.get_decoder(), model.get_output_embeddings())
    model.save_pretrained(folder)
    processor.save_pretrained(folder)


def _text_settings(tokenizer: Any, settings: NanoSettings) -> dict[str, Any]:
    return {
        "vocab_size": len(tokenizer),
        "hidden_size": settings.width,
        "intermediate_size": 2 * settings.width,
        "num_hidden_layers": settings.layers,
        "num_attention_heads": settings.width // _HEAD_SIZE,
        "max_position_embeddings": 4096,
        "initializer_range": (3 * settings.width) ** -0.5,  # the usual 0.02 is meant for widths near 1,000
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
    }


def _llava(tokenizer: Any, media: Sequence[Media], settings: NanoSettings) -> tuple[Any, Any]:
    colours, side = _colour_statistics(media), settings.patches * settings.patch_pixels
    processor = transformers.LlavaProcessor(
        transformers.SiglipImageProcessor(size={"height": side, "width": side}, **colours),
        tokenizer,
        patch_size=settings.patch_pixels,
        vision_feature_select_strategy="full",
        chat_template=template_text("nano"),
    )
    vision = transformers.SiglipVisionConfig(
        hidden_size=_VISION_WIDTH,
        intermediate_size=2 * _VISION_WIDTH,
        num_hidden_layers=1,
        num_attention_heads=_VISION_WIDTH // _HEAD_SIZE,
        image_size=side,
        patch_size=settings.patch_pixels,
        vision_use_head=False,
    )
    text = transformers.LlamaConfig(
        **_text_settings(tokenizer, settings), **(_INDUCTION_CONFIG if settings.copying else {})
    )
    config = transformers.LlavaConfig(
        vision_config=vision,
        text_config=text,
        image_token_index=processor.image_token_id,
        image_seq_length=settings.patches**2,
        vision_feature_layer=-1,
        vision_feature_select_strategy="full",
    )
    model = transformers.LlavaForConditionalGeneration(config)
    model.get_encoder("image").embeddings.position_embedding.weight.data = _smooth_positions(settings.patches)
    return model, processor


def _omni(tokenizer: Any, media: Sequence[Media], settings: NanoSettings) -> tuple[Any, Any]:
    """Two frames become about `patches` squared tokens, and a second of sound 25."""
    if settings.copying:
        raise UsageError("a nano model for video or audio has no heads that copy; set model.nano.copying=false")
    tokenizer.add_special_tokens({"extra_special_tokens": list(_OMNI_TOKENS.values())})
    tokenizer._set_model_specific_special_tokens(_OMNI_TOKENS)
    ids = {name: tokenizer.convert_tokens_to_ids(token) for name, token in _OMNI_TOKENS.items()}
    patch, area = settings.patch_pixels, (settings.patches * settings.patch_pixels) ** 2
    pixels = {"size": {"shortest_edge": area, "longest_edge": area}, "patch_size": patch, "merge_size": 1}
    pixels |= _colour_statistics(media)
    tokenizer.init_kwargs["size"] = pixels["size"]  # Only this overrides the processor's own size for a video.
    seconds = math.ceil(max((one.duration for one in media if isinstance(one, Audio)), default=1))
    processor = transformers.Qwen2_5OmniProcessor(
        transformers.Qwen2VLImageProcessor(**pixels),
        transformers.Qwen2VLVideoProcessor(**pixels, cap_pixels_per_frame=False),
        transformers.WhisperFeatureExtractor(feature_size=_MEL_BINS, chunk_length=2 * seconds),
        tokenizer,
        template_text("nano_clips"),
    )
    heads, scale = _VISION_WIDTH // _HEAD_SIZE, {"initializer_range": (3 * _VISION_WIDTH) ** -0.5}
    vision = {"depth": 1, "hidden_size": _VISION_WIDTH, "intermediate_size": 2 * _VISION_WIDTH, "num_heads": heads}
    vision |= {"patch_size": patch, "spatial_merge_size": 1, "out_hidden_size": settings.width}
    audio = {"num_mel_bins": _MEL_BINS, "d_model": _VISION_WIDTH, "encoder_ffn_dim": 2 * _VISION_WIDTH}
    audio |= {"encoder_layers": 1, "encoder_attention_heads": heads, "output_dim": settings.width}
    rope = {"rope_type": "default", "rope_theta": 10_000.0, "mrope_section": [4, 6, 6]}
    text = _text_settings(tokenizer, settings)
    config = transformers.Qwen2_5OmniThinkerConfig(
        audio_config={**audio, **scale},
        vision_config={**vision, **scale, "fullatt_block_indexes": [0]},
        text_config=text | {"num_key_value_heads": text["num_attention_heads"], "rope_parameters": rope},
        position_id_per_seconds=2,
        initializer_range=text["initializer_range"],
        **{f"{kind}_token_index": ids[f"{kind}_token"] for kind in ("image", "video", "audio")},
        vision_start_token_id=ids["vision_bos_token"],
        audio_start_token_id=ids["audio_bos_token"],
        audio_end_token_id=ids["audio_eos_token"],
    )
    return transformers.Qwen2_5OmniThinkerForConditionalGeneration(config), processor


def _smooth_positions(patches: int) -> torch.Tensor:
    """[patches ** 2, width]: a random smooth code for the row plus one for the column.

    From unrelated vectors, a model this small is slow to learn what "above" and "left" mean.
    """
    frequencies = torch.arange(1, patches)
    waves = torch.cos(torch.pi * (torch.arange(patches)[:, None] + 0.5) * frequencies / patches) / frequencies
    rows, columns = waves @ torch.randn(2, patches - 1, _VISION_WIDTH)
    return 0.7 * (rows[:, None] + columns[None]).flatten(0, 1)


def _colour_statistics(media: Sequence[Media]) -> dict[str, list[float]]:
    """Normalising by these brings the background near zero, so that objects stand out from the first step."""
    shown = [one.frames if isinstance(one, Video) else [one] for one in media]
    if not (images := [image for each in shown for image in each if isinstance(image, Image.Image)]):
        return {}
    pixels = np.concatenate([np.asarray(image.resize((32, 32))).reshape(-1, 3) for image in images]) / 255
    return {"image_mean": pixels.mean(0).round(3).tolist(), "image_std": pixels.std(0).clip(0.1).round(3).tolist()}
