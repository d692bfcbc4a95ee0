"""The config files of the three releases, at their real size or a smaller one."""

from typing import Any

RELEASES = {"VoxCPM-0.5B": "voxcpm-0.5b", "VoxCPM1.5": "voxcpm-1.5", "VoxCPM2": "voxcpm2"}

# Layers of the base LM, the residual LM, and each local transformer.
_DEPTHS = {"VoxCPM-0.5B": (24, 6, 4), "VoxCPM1.5": (24, 8, 8), "VoxCPM2": (28, 8, 12)}
_VAES: dict[str, dict[str, Any]] = {
    "VoxCPM-0.5B": {},
    "VoxCPM1.5": {
        "encoder_dim": 64,
        "latent_dim": 64,
        "encoder_rates": [2, 3, 6, 7, 7],
        "sample_rate": 44100,
        "decoder_dim": 2048,
        "decoder_rates": [7, 7, 6, 3, 2],
    },
    "VoxCPM2": {
        "encoder_dim": 128,
        "latent_dim": 64,
        "sr_bin_boundaries": [20000, 30000, 40000],
        "encoder_rates": [2, 5, 8, 8],
        "sample_rate": 16000,
        "decoder_dim": 2048,
        "decoder_rates": [8, 6, 5, 2, 2, 2],
        "out_sample_rate": 48000,
    },
}


def config_file(name: str, size: str) -> dict[str, Any]:
    """The released LongRoPE factors were found by search. A smooth curve replaces them here."""
    two, real = name == "VoxCPM2", size == "real"
    base, residual, local = (3, 2, 2) if size == "tiny" else _DEPTHS[name]
    heads, pairs = 16 if real else 4, 64 if two else 32
    head_size = {"kv_channels": 128} if two else {}
    if real:
        width, ffn, local_width, local_ffn = (2048, 6144, 1024, 4096) if two else (1024, 4096, 1024, 4096)
    else:
        width, ffn, local_width, local_ffn = (192, 320, 128, 192) if two else (256, 320, 256, 192)
    factors = [round(40 ** (pair / pairs), 4) for pair in range(pairs)]
    part = {"hidden_dim": local_width, "ffn_dim": local_ffn, "num_heads": heads, "num_layers": local, **head_size}
    solver = {"sigma_min": 1e-6, "solver": "euler", "t_scheduler": "log-norm", "inference_cfg_rate": 2.0}
    vae = _VAES[name] | ({} if real else {"encoder_dim": 4, "decoder_dim": 256 if two else 128})
    return {
        "architecture": "voxcpm2" if two else "voxcpm",
        "lm_config": {
            "hidden_size": width,
            "intermediate_size": ffn,
            "num_hidden_layers": base,
            **head_size,
            "num_attention_heads": heads,
            "num_key_value_heads": 2,
            "vocab_size": 73448 if real else 1024,
            "use_mup": False,
            "scale_emb": 12,
            "scale_depth": 1.4,
            "dim_model_base": 256,
            "rms_norm_eps": 1e-5,
            "bos_token_id": 1,
            "eos_token_id": 2,
            "max_position_embeddings": 32768,
            "rope_theta": 10000,
            "rope_scaling": {
                "type": "longrope",
                "original_max_position_embeddings": 32768,
                "short_factor": factors,
                "long_factor": factors,
            },
        },
        "patch_size": 2 if name == "VoxCPM-0.5B" else 4,
        "feat_dim": 64,
        "scalar_quantization_latent_dim": (512 if two else 256) if real else 32,
        "scalar_quantization_scale": 9,
        "residual_lm_num_layers": residual,
        **({"residual_lm_no_rope": True} if two else {}),
        "encoder_config": part,
        "dit_config": part | {"cfm_config": solver} | ({"mean_mode": False} if two else {}),
        **({"audio_vae_config": vae} if vae else {}),
        "max_length": (4096 if name == "VoxCPM-0.5B" else 8192) if real else 1024,
        "device": "cuda",
        "dtype": "bfloat16",
    }
