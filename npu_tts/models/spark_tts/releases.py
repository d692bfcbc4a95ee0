"""The config files of the release, and of smaller checkpoints in its layout."""

from typing import Any

from npu_tts.models.language.synthetic import qwen2_config, text_tokens
from npu_tts.models.spark_tts.layout import SAVED_BY
from npu_tts.models.spark_tts.prompt import PITCH, SPEECH, SPEED, VOICE

Json = dict[str, Any]

OUTER = {"sample_rate": 16000, "latent_hop_length": 320, "ref_segment_duration": 6, "volume_normalize": True}
_NUMBERED = {VOICE: 4096, SPEECH: 8192, PITCH: 1001, "pitch_label": 5, SPEED: 11, "speed_label": 5, "gender": 2}
_SECTIONS = ("content", "style_label", "acoustic_token", "global_token", "semantic_token")
ADDED = (  # those that speech uses
    *("endoftext", "im_start", "im_end", "task_tts", "task_controllable_tts"),
    *(f"{kind}_{number}" for kind, count in _NUMBERED.items() for number in range(count)),
    *(f"{edge}_{section}" for edge in ("start", "end") for section in _SECTIONS),
)


def language(size: str) -> Json:
    return qwen2_config(size, 166_000 if size == "real" else 13_600) | {
        "bos_token_id": text_tokens(size),
        "eos_token_id": text_tokens(size) + ADDED.index("im_end"),
        "hidden_act": "silu",
        "torch_dtype": "bfloat16",
        "transformers_version": SAVED_BY,
        "attention_dropout": 0.0,
        "initializer_range": 0.02,
        "max_window_layers": 21,
        "sliding_window": 32768,
        "use_sliding_window": False,
        "use_cache": True,
    }


def codec(size: str) -> Json:
    wide, width, inner, wave, latent = (1024, 384, 2048, 1536, 128) if size == "real" else (32, 24, 48, 128, 16)

    def net(layers: int, **more: Any) -> Json:
        sizes = {"input_channels": wide, "vocos_dim": width, "vocos_intermediate_dim": inner, "out_channels": wide}
        return sizes | {"vocos_num_layers": 2 if size == "tiny" else layers, **more}

    mel = {"sample_rate": 16000, "n_fft": 1024, "win_length": 640, "hop_length": 320, "num_mels": 128}
    speaker = {"input_dim": 128, "out_dim": wide, "latent_dim": latent, "token_num": 32, "fsq_levels": [4] * 6}
    training = {
        "commitment": 0.25,
        "codebook_loss_weight": 2.0,
        "use_l2_normlize": True,
        "threshold_ema_dead_code": 0.2,
    }
    parts = {
        "mel_params": mel | {"mel_fmin": 10, "mel_fmax": None},
        "encoder": net(12, sample_ratios=[1, 1]),
        "quantizer": {"input_dim": wide, "codebook_size": 8192, "codebook_dim": 8, **training},
        "speaker_encoder": speaker | {"fsq_num_quantizers": 1},
        "prenet": net(12, condition_dim=wide, sample_ratios=[1, 1], use_tanh_at_final=False),
        "postnet": net(6, use_tanh_at_final=False),
        "decoder": {"input_channel": wide, "channels": wave, "rates": [8, 5, 4, 2], "kernel_sizes": [16, 11, 8, 4]},
    }
    return {"audio_tokenizer": parts}


def wav2vec(size: str) -> Json:
    real = size == "real"
    return {
        "hidden_size": 1024 if real else 32,
        "intermediate_size": 4096 if real else 32,
        "num_hidden_layers": 24 if real else 18,
        "num_attention_heads": 16 if real else 2,
        "conv_dim": [512 if real else 16] * 7,
        "conv_bias": True,
        "feat_extract_norm": "layer",
        "do_stable_layer_norm": True,
    }
