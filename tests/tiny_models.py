"""Real architectures with tiny random weights, saved as a user's model would be."""

import asyncio

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from worldloop import Observation
from worldloop.inference.loading import load_policy
from worldloop.models.nano import build_nano
from worldloop.recipes.schema import MemorySettings, ModelSettings, NanoSettings

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SMOLVLM_128_PIXELS = {
    "do_image_splitting": False,
    "size": {"longest_edge": 128},
    "max_image_size": {"longest_edge": 128},
    "image_seq_len": 4,
}

SAVED_IN_BFLOAT16 = ("qwen2", "qwen3", "deep")

_DEEP = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 28, "initializer_range": 0.02}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_OSS_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_SPECIAL = ["<|im_end|>", "<|im_start|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]

# Like Qwen3's, it drops the reasoning of earlier replies.
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% for part in ([{'text': m.content}] if m.content is string else m.content) %}"
    "{% if part.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>"
    "{% elif part.type == 'video' %}<|vision_start|><|video_pad|><|vision_end|>"
    "{% elif part.type == 'audio' %}<|audio_bos|><|AUDIO|><|audio_eos|>"
    "{% elif m.role == 'assistant' %}{{ part.text.split('</think>')[-1] }}"
    "{% else %}{{ part.text }}{% endif %}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def byte_tokenizer(template=CHATML):
    """One token for each byte, and one for "ab"."""
    vocabulary = {piece: index for index, piece in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("a", "b")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(_SPECIAL)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|im_end|>", pad_token="<|im_end|>", chat_template=template
    )


def _text(tokenizer, **more):
    return {
        "vocab_size": len(tokenizer) + 7,  # real models pad their vocabulary too
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "initializer_range": 0.1,
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": None,
        **more,
    }


def qwen_processor(processor_class, patch):
    size = {"shortest_edge": 32 * 32, "longest_edge": 128 * 128}
    images = transformers.Qwen2VLImageProcessor(patch_size=patch, size=size)
    video_class = transformers.Qwen2VLVideoProcessor if patch == 14 else transformers.Qwen3VLVideoProcessor
    return processor_class(images, byte_tokenizer(), video_class(patch_size=patch, size=size), chat_template=CHATML)


def qwen_token_ids(tokenizer):
    names = ["vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id"]
    return dict(zip(names, tokenizer.convert_tokens_to_ids(_SPECIAL[2:]), strict=True))


def _qwen(name):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}
    vision = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 64}
    if name == "qwen2_5_vl":
        processor = qwen_processor(transformers.Qwen2_5_VLProcessor, 14)
        config_class, text, vision = transformers.Qwen2_5_VLConfig, {}, {**vision, "fullatt_block_indexes": [1]}
    elif name == "qwen3_vl":
        processor = qwen_processor(transformers.Qwen3VLProcessor, 16)
        config_class, text = transformers.Qwen3VLConfig, {"head_dim": 16}
        vision |= {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16}
    else:
        processor = qwen_processor(transformers.Qwen3VLProcessor, 16)
        config_class, vision = transformers.Qwen3_5Config, {**vision, "num_position_embeddings": 16}
        text = {"head_dim": 64, "layer_types": ["linear_attention", "full_attention"]}
        text |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
        text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    text = _text(processor.tokenizer, rope_parameters=rope, **text)
    config = config_class(text_config=text, vision_config=vision, **qwen_token_ids(processor.tokenizer))
    return transformers.AutoModelForImageTextToText.from_config(config), processor


def _marked_template(image):
    return CHATML.replace("<|vision_start|><|image_pad|><|vision_end|>", image)


def _gemma(name):
    """Windows of 16 tokens, which the tests' conversations outrun. The tokens of an image attend both ways."""
    tokenizer = byte_tokenizer()
    marks = {"boi_token": "<|vision_start|>", "eoi_token": "<|vision_end|>", "image_token": "<|image_pad|>"}
    audio = dict.fromkeys(["audio_token", "boa_token", "eoa_token"], "<|video_pad|>")
    tokenizer._set_model_specific_special_tokens(marks | audio)
    layers = {"sliding_window": 16, "head_dim": 16, "layer_types": ["sliding_attention", "full_attention"]}
    vision = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    start, end, image = tokenizer.convert_tokens_to_ids(list(marks.values()))
    if name == "gemma3":
        images = transformers.Gemma3ImageProcessor(size={"height": 32, "width": 32})
        processor = transformers.Gemma3Processor(images, tokenizer, _marked_template(marks["boi_token"]), 4)
        config = transformers.Gemma3Config(
            text_config=_text(tokenizer, **layers, query_pre_attn_scalar=16),
            vision_config=vision | {"image_size": 32, "patch_size": 8},
            mm_tokens_per_image=4,
            boi_token_index=start,
            eoi_token_index=end,
            image_token_index=image,
        )
        model = transformers.AutoModelForImageTextToText.from_config(config)
        torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.2)
        return model, processor
    processor = transformers.Gemma4Processor(
        transformers.Gemma4AudioFeatureExtractor(),
        transformers.Gemma4ImageProcessor(patch_size=4, max_soft_tokens=70, pooling_kernel_size=2),
        tokenizer,
        transformers.Gemma4VideoProcessor(),
        chat_template=_marked_template(marks["image_token"]),
    )
    layers |= {"layer_types": layers["layer_types"] * 2, "num_hidden_layers": 4, "num_kv_shared_layers": 2}
    own = {"global_head_dim": 32, "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": len(tokenizer) + 7}
    own |= {"use_bidirectional_attention": "vision", "final_logit_softcapping": 3.0, "pad_token_id": 0}
    config = transformers.Gemma4Config(
        text_config=_text(tokenizer, **layers, **own),
        vision_config=vision | {"patch_size": 4, "pooling_kernel_size": 2, "head_dim": 16, "num_key_value_heads": 2},
        boi_token_id=start,
        eoi_token_id=end,
        image_token_id=image,
    )
    return transformers.AutoModelForImageTextToText.from_config(config), processor


def _internvl():
    tokenizer = byte_tokenizer()
    names = ["start_image_token", "end_image_token", "context_image_token", "video_token"]
    tokenizer._set_model_specific_special_tokens(dict(zip(names, _SPECIAL[2:], strict=True)))
    images = transformers.GotOcr2ImageProcessor(size={"height": 32, "width": 32}, max_patches=2)
    processor = transformers.InternVLProcessor(
        images, tokenizer, transformers.InternVLVideoProcessor(), 4, _marked_template("<|image_pad|>")
    )
    vision = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.InternVLConfig(
        text_config=_text(tokenizer, model_type="qwen2"),
        vision_config=vision | {"image_size": 32, "patch_size": 8},
        image_token_id=tokenizer.convert_tokens_to_ids("<|image_pad|>"),
        image_seq_length=4,
    )
    return transformers.AutoModelForImageTextToText.from_config(config), processor


def _hearing(name):
    """The whole of Qwen2.5-Omni, as it is on the hub, but for the part that speaks."""
    tokenizer, sounds = byte_tokenizer(), transformers.WhisperFeatureExtractor(feature_size=16, chunk_length=2)
    marks = {"audio_bos_token": "<|audio_bos|>", "audio_eos_token": "<|audio_eos|>", "audio_token": "<|AUDIO|>"}
    tokenizer.add_special_tokens({"extra_special_tokens": list(marks.values())})
    names = ["vision_bos_token", "vision_eos_token", "image_token", "video_token"]
    tokenizer._set_model_specific_special_tokens(marks | dict(zip(names, _SPECIAL[2:], strict=True)))
    start, end, sound = tokenizer.convert_tokens_to_ids(list(marks.values()))
    audio = {"num_mel_bins": 16, "d_model": 32, "encoder_layers": 1, "encoder_attention_heads": 2}
    audio |= {"encoder_ffn_dim": 48, "max_source_positions": 100, "initializer_range": 0.1}
    if name == "qwen2_audio":
        text = _text(tokenizer, model_type="qwen2")
        config = transformers.Qwen2AudioConfig(audio_config=audio, text_config=text, audio_token_index=sound)
        model = transformers.Qwen2AudioForConditionalGeneration(config)
        return model, transformers.Qwen2AudioProcessor(sounds, tokenizer, CHATML)
    seeing, ids = qwen_processor(transformers.Qwen2_5_VLProcessor, 14), qwen_token_ids(tokenizer)
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 64}
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}
    thinker = {
        "audio_config": audio | {"output_dim": 64},
        "vision_config": vision | {"fullatt_block_indexes": [0]},
        "text_config": _text(tokenizer, rope_parameters=rope),
        "initializer_range": 0.1,
        "image_token_index": ids["image_token_id"],
        "video_token_index": ids["video_token_id"],
        "vision_start_token_id": ids["vision_start_token_id"],
        **{"audio_token_index": sound, "audio_start_token_id": start, "audio_end_token_id": end},
    }
    config = transformers.Qwen2_5OmniConfig(thinker_config=thinker, enable_audio_output=False)
    parts = (seeing.image_processor, seeing.video_processor, sounds, tokenizer, CHATML)
    return transformers.Qwen2_5OmniForConditionalGeneration(config), transformers.Qwen2_5OmniProcessor(*parts)


def save_tiny(name, folder):
    torch.manual_seed(0)
    if name == "nano":
        return build_nano(folder, [Observation("Look at the lake.")] * 2, NanoSettings(width=64, layers=2), seed=0)
    if name in ("qwen2_5_vl", "qwen3_vl", "qwen3_5"):
        model, processor = _qwen(name)
    elif name in ("qwen2_audio", "qwen2_5_omni"):
        model, processor = _hearing(name)
    elif name in ("gemma3", "gemma4", "internvl"):
        model, processor = _internvl() if name == "internvl" else _gemma(name)
    else:
        processor = byte_tokenizer(None if name == "gpt2" else CHATML)
        ends = {"bos_token_id": None, "eos_token_id": processor.eos_token_id}
        config = {
            "llama": transformers.LlamaConfig(**_text(processor)),
            "deep": transformers.LlamaConfig(**_text(processor) | _DEEP),
            "mistral": transformers.MistralConfig(**_text(processor, sliding_window=16)),
            "qwen2": transformers.Qwen2Config(**_text(processor)),
            "qwen3": transformers.Qwen3Config(**_text(processor, head_dim=32)),
            "qwen3_moe": transformers.Qwen3MoeConfig(**_text(processor, head_dim=16, **_EXPERTS)),
            "gpt_oss": transformers.GptOssConfig(**_text(processor, head_dim=16, sliding_window=16, **_OSS_EXPERTS)),
            "granite": transformers.GraniteConfig(**_text(processor, logits_scaling=4.0)),
            "gpt2": transformers.GPT2Config(vocab_size=len(processor), n_embd=32, n_layer=2, n_head=2, **ends),
        }[name]
        model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        if parameter.ndim == 1:  # norms start at 1 and biases at 0, which would hide a fault in their use
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.to(torch.bfloat16 if name in SAVED_IN_BFLOAT16 else torch.float32).save_pretrained(folder)
    processor.save_pretrained(folder)
    return None


def load(source, memory=None, scratch=None, **settings):
    settings = ModelSettings.model_validate({"name": str(source), "device": "cpu", **settings})
    return asyncio.run(load_policy(settings, memory or MemorySettings(), scratch=scratch))
