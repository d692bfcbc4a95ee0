"""The config files of the five releases, at their real size or a smaller one."""

from typing import Any

from npu_tts.models.qwen3_tts.config import TASKS

Json = dict[str, Any]

RELEASES = {
    "Qwen3-TTS-12Hz-0.6B-CustomVoice": "qwen-customvoice",
    "Qwen3-TTS-12Hz-0.6B-Base": "qwen-base",
    "Qwen3-TTS-12Hz-1.7B-CustomVoice": "qwen-customvoice-1b7",
    "Qwen3-TTS-12Hz-1.7B-Base": "qwen-base-1b7",
    "Qwen3-TTS-12Hz-1.7B-VoiceDesign": "qwen-voicedesign",
}

# fmt: off
_LANGUAGES = {
    "english": 2050, "german": 2053, "spanish": 2054, "chinese": 2055, "japanese": 2058,
    "french": 2061, "korean": 2064, "russian": 2069, "italian": 2070, "portuguese": 2071,
}
_VOICES = {
    "serena": 3066, "vivian": 3065, "uncle_fu": 3010, "ryan": 3061, "aiden": 2861,
    "ono_anna": 2873, "sohee": 2864, "eric": 2875, "dylan": 2878,
}
_CODEC_IDS = {
    "pad": 2148, "bos": 2149, "eos_token": 2150, "think": 2154, "nothink": 2155, "think_bos": 2156, "think_eos": 2157,
}
TEXT_IDS = {
    "assistant": 77091, "im_start": 151644, "im_end": 151645, "tts_pad": 151671, "tts_bos": 151672, "tts_eos": 151673,
}
# fmt: on
_DIALECTS = {"eric": ("sichuan_dialect", 2062), "dylan": ("beijing_dialect", 2074)}


def _stack(layers: int, width: int, ffn: int, heads: int, kv_heads: int, head_dim: int) -> Json:
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": ffn,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "attention_bias": False,
        "attention_dropout": 0,
    }


def _main(release: str, size: str) -> Json:
    """As in the releases, heads times head size differs from the width, and 1.7B is wider than its predictor."""
    task = next(task for task, title in TASKS.items() if release.endswith(title))
    wide, voiced = "1.7B" in release, task == "custom_voice"
    depths = (3, 2) if size == "tiny" else (28, 5)
    if size == "real":
        talker = _stack(depths[0], 2048 if wide else 1024, 6144 if wide else 3072, 16, 8, 128)
        predictor, speaker = _stack(depths[1], 1024, 3072, 16, 8, 128), {}
    else:
        talker, predictor = (
            _stack(depths[0], 192 if wide else 128, 256, 4, 2, 128),
            _stack(depths[1], 128, 192, 4, 2, 128),
        )
        speaker = {"enc_channels": [32, 32, 32, 32, 96], "enc_attention_channels": 16, "enc_se_channels": 16}
    both = {"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 1_000_000, "num_code_groups": 16}
    both |= {"initializer_range": 0.02, "use_cache": True, "use_sliding_window": False, "sliding_window": None}
    predictor |= both | {"model_type": "qwen3_tts_talker_code_predictor", "vocab_size": 2048, "rope_scaling": None}
    predictor |= {"layer_types": ["full_attention"] * depths[1], "max_window_layers": 28, "tie_word_embeddings": False}
    talker |= both | {
        "model_type": "qwen3_tts_talker",
        "code_predictor_config": predictor | {"max_position_embeddings": 65536},
        "vocab_size": 3072,
        "text_vocab_size": 151936,
        "text_hidden_size": 2048 if size == "real" else 32,
        "max_position_embeddings": 32768,
        "position_id_per_seconds": 13,
        "rope_scaling": {"interleaved": True, "mrope_section": [24, 20, 20], "rope_type": "default", "type": "default"},
        "codec_language_id": _LANGUAGES | (dict(_DIALECTS.values()) if voiced else {}),
        "spk_id": _VOICES if voiced else {},
        "spk_is_dialect": {name: name in _DIALECTS and _DIALECTS[name][0] for name in _VOICES if voiced},
        **{f"codec_{name}_id": number for name, number in _CODEC_IDS.items()},
    }
    speaker |= {"enc_dim": talker["hidden_size"], "sample_rate": 24000}
    return {
        "architectures": ["Qwen3TTSForConditionalGeneration"],
        "model_type": "qwen3_tts",
        "tokenizer_type": "qwen3_tts_tokenizer_12hz",
        "tts_model_size": "1b7" if wide else "0b6",
        "tts_model_type": task,
        "talker_config": talker,
        **({"speaker_encoder_config": speaker} if task == "base" else {}),
        **{f"{name}_token_id": number for name, number in TEXT_IDS.items()},
        "transformers_version": "4.57.3",
    }


def _codec(size: str) -> Json:
    layers = 2 if size == "tiny" else 8
    if size == "real":
        decoder = _stack(layers, 512, 1024, 16, 16, 64) | {"latent_dim": 1024, "codebook_dim": 512, "decoder_dim": 1536}
        encoder = _stack(layers, 512, 2048, 8, 8, 64) | {"num_filters": 64, "codebook_dim": 256}
    else:
        decoder = _stack(layers, 48, 96, 2, 2, 64) | {"latent_dim": 64, "codebook_dim": 32, "decoder_dim": 128}
        encoder = _stack(layers, 64, 96, 1, 1, 64) | {"num_filters": 4, "codebook_dim": 16}
    both = {"codebook_size": 2048, "num_semantic_quantizers": 1, "rope_theta": 10000, "max_position_embeddings": 8000}
    decoder |= both | {
        "hidden_act": "silu",
        "rms_norm_eps": 1e-5,
        "sliding_window": 72,
        "num_quantizers": 16,
        "upsampling_ratios": [2, 2],
        "upsample_rates": [8, 5, 4, 3],
        "layer_scale_initial_scale": 0.01,
        "semantic_codebook_size": 4096,
        "vector_quantization_hidden_dimension": decoder["codebook_dim"],
    }
    encoder |= both | {
        "hidden_act": "gelu",
        "norm_eps": 1e-5,
        "sliding_window": 250,
        "num_quantizers": 32,
        "sampling_rate": 24000,
        "upsampling_ratios": [8, 6, 5, 4],
        "kernel_size": 7,
        "residual_kernel_size": 3,
        "last_kernel_size": 3,
        "compress": 2,
        "upsample_groups": encoder["hidden_size"],
        "vector_quantization_hidden_dimension": encoder["codebook_dim"],
        "_frame_rate": 12.5,
        "audio_channels": 1,
        "dilation_growth_rate": 2,
        "num_residual_layers": 1,
        "pad_mode": "constant",
        "trim_right_ratio": 1.0,
        "use_causal_conv": True,
        "dtype": "float32",
        "initializer_range": 0.02,
        "layer_scale_initial_scale": 0.01,
        "transformers_version": "4.57.0.dev0",
        **dict.fromkeys(("normalize", "use_cache", "use_conv_shortcut", "use_streaming"), False),
    }
    return {
        "architectures": ["Qwen3TTSTokenizerV2Model"],
        "model_type": "qwen3_tts_tokenizer_12hz",
        "encoder_valid_num_quantizers": 16,
        **dict.fromkeys(("input_sample_rate", "output_sample_rate"), 24000),
        **dict.fromkeys(("encode_downsample_rate", "decode_upsample_rate"), 1920),
        "decoder_config": decoder,
        "encoder_config": encoder,
        "transformers_version": "4.57.3",
    }


def config_files(name: str, size: str) -> dict[str, Json]:
    """Return each JSON file of the release `name`, by its path. `deep` has the real depth at the `tiny` widths."""
    sampling = {"temperature": 0.9, "top_k": 50, "top_p": 1.0}
    padding = {"padding_value": 0.0, "return_attention_mask": True}
    return {
        "config.json": _main(name, size),
        "speech_tokenizer/config.json": _codec(size),
        "generation_config.json": {
            **dict.fromkeys(("do_sample", "subtalker_dosample"), True),
            **{prefix + key: value for prefix in ("", "subtalker_") for key, value in sampling.items()},
            "repetition_penalty": 1.05,
            "max_new_tokens": 8192,
        },
        "preprocessor_config.json": {"processor_class": "Qwen3TTSProcessor", "padding_side": "left", **padding},
        "speech_tokenizer/preprocessor_config.json": {
            "feature_extractor_type": "EncodecFeatureExtractor",
            "feature_size": 1,
            **dict.fromkeys(("chunk_length_s", "overlap")),
            "sampling_rate": 24000,
            "padding_side": "right",
            **padding,
        },
    }
