"""Text and image encoders, at the published size or narrow, and the tokenizer that they share.

Every network here is built on the meta device by `pipelines.build_pipeline`.
"""

from typing import Any

import tokenizers
import transformers
from torch import nn

_BYTES = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
# CLIP pools at the end token, which some of its versions find as the highest id.
_TOKENS = ["<pad>", *_BYTES, "</s>"]
_END = len(_TOKENS) - 1
_VISION_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
_SPECIAL_IDS = {"pad_token_id": 0, "bos_token_id": _END, "eos_token_id": _END}


def byte_tokenizer(max_length: int, *, keep_end: bool = False) -> Any:
    """One token a byte, so that prompts in any script differ and nothing is downloaded."""
    vocabulary = {token: index for index, token in enumerate(_TOKENS)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single="$A </s>", special_tokens=[("</s>", _END)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<pad>",
        eos_token="</s>",
        model_max_length=max_length,
        truncation_side="left" if keep_end else "right",
    )


def umt5(width: int, small: bool) -> nn.Module:
    """UMT5-XXL."""
    shape = _t5_shape(width, small, vocabulary=256384)
    return transformers.UMT5EncoderModel(transformers.UMT5Config(**shape))


def t5(width: int, small: bool) -> nn.Module:
    """T5-XXL, version 1.1."""
    shape = _t5_shape(width, small, vocabulary=32128)
    return transformers.T5EncoderModel(transformers.T5Config(**shape))


def _t5_shape(width: int, small: bool, vocabulary: int) -> dict[str, Any]:
    return {
        "d_model": width,
        "vocab_size": len(_TOKENS) if small else vocabulary,
        "num_layers": 1 if small else 24,
        "num_heads": 8 if small else 64,
        "d_kv": 8 if small else 64,
        "d_ff": 64 if small else 10240,
        "feed_forward_proj": "gated-gelu",
        "pad_token_id": 0,
        "eos_token_id": _END,
    }


def clip(width: int, small: bool) -> nn.Module:
    """CLIP-L's text tower."""
    config = transformers.CLIPTextConfig(
        hidden_size=width,
        projection_dim=width,
        vocab_size=len(_TOKENS) if small else 49408,
        num_hidden_layers=1 if small else 12,
        num_attention_heads=max(width // 64, 4),
        intermediate_size=64 if small else 3072,
        **_SPECIAL_IDS,
    )
    return transformers.CLIPTextModel(config)


def clip_vision(width: int, small: bool) -> nn.Module:
    """CLIP ViT-H's image tower. Wan reads its last layer but one."""
    config = transformers.CLIPVisionConfig(
        hidden_size=width,
        projection_dim=64 if small else 1024,
        num_hidden_layers=3 if small else 32,
        num_attention_heads=4 if small else 16,
        intermediate_size=64 if small else 5120,
        patch_size=14,
        hidden_act="gelu",
    )
    return transformers.CLIPVisionModelWithProjection(config)


def clip_processor() -> Any:
    return transformers.CLIPImageProcessor()


def llama(width: int, small: bool) -> nn.Module:
    """Llama 3 8B, with the rows that LLaVA adds to its table."""
    config = transformers.LlamaConfig(
        hidden_size=width,
        vocab_size=len(_TOKENS) if small else 128320,
        # HunyuanVideo skips the last two layers, so the third is the first that counts.
        num_hidden_layers=3 if small else 32,
        num_attention_heads=4 if small else 32,
        num_key_value_heads=4 if small else 8,
        head_dim=32 if small else 128,
        intermediate_size=64 if small else 14336,
        max_position_embeddings=8192,
        rms_norm_eps=1e-5,
        rope_theta=500000.0,
        **_SPECIAL_IDS,
    )
    return transformers.LlamaModel(config)


def qwen3(width: int, small: bool) -> nn.Module:
    """Qwen3 4B. Z-Image skips the last layer."""
    shape = _qwen_shape(width) | {"head_dim": 64}
    if not small:
        shape |= {"vocab_size": 151936, "num_hidden_layers": 36, "intermediate_size": 9728}
        shape |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
    return transformers.Qwen3Model(transformers.Qwen3Config(**shape))


def qwen_vl(width: int, small: bool, *, sees_images: bool = False) -> nn.Module:
    """Qwen2.5-VL 7B. Text-to-image never runs its vision tower."""
    text = _qwen_shape(width)
    ids: dict[str, Any] = {key: i for i, key in enumerate(_VISION_TOKENS, _END + 1) if sees_images}
    text["vocab_size"] += len(ids)
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    if width > 128:
        text["num_attention_heads"] = width // 128
    if not small:
        text |= {"vocab_size": 152064, "num_hidden_layers": 28, "intermediate_size": 18944}
        vision = {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16}
    # The three sections share out half of a head's channels.
    sections = [share * width // text["num_attention_heads"] // 16 for share in (2, 3, 3)]
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": sections}
    config = transformers.Qwen2_5_VLConfig(
        text_config={**text, "rope_parameters": rope},
        vision_config={**vision, "out_hidden_size": width, "fullatt_block_indexes": [0]},
        **ids,
    )
    return transformers.Qwen2_5_VLForConditionalGeneration(config)


def qwen_vl_processor(is_tiny: bool) -> Any:
    """A tiny one shrinks an image to 16 tokens."""
    tokenizer = byte_tokenizer(4096)
    tokenizer.add_tokens(list(_VISION_TOKENS.values()), special_tokens=True)
    size = {"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * (16 if is_tiny else 16384)}
    return transformers.Qwen2_5_VLProcessor(
        image_processor=transformers.Qwen2VLImageProcessor(size=size),
        tokenizer=tokenizer,
        video_processor=transformers.Qwen2VLVideoProcessor(),
    )


def _qwen_shape(width: int) -> dict[str, Any]:
    return {
        "hidden_size": width,
        "vocab_size": len(_TOKENS),
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "intermediate_size": 64,
        **_SPECIAL_IDS,
    }
