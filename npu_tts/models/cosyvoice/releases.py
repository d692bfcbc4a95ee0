"""The config files of the releases, and of smaller checkpoints in their layout."""

from typing import Any

import yaml

from npu_tts.models.cosyvoice.hyperyaml import CLASS
from npu_tts.models.language.synthetic import qwen2_config

Json = dict[str, Any]

MARKERS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
_DILATIONS = [[1, 3, 5] for _ in range(3)]


def language(size: str) -> Json:
    return qwen2_config(size, 151_936 if size == "real" else 576)


def _new(name: str, **arguments: Any) -> Json:
    return {CLASS: f"!new:{name}", **arguments}


def _function(name: str, **arguments: Any) -> Json:
    return {CLASS: f"!name:{name}", **arguments}


def _flow(version: int, size: str, codes: int) -> Json:
    real, tiny, encoders = size == "real", size == "tiny", "cosyvoice.transformer.upsample_encoder"
    if version == 3:
        sizes = {"dim": 1024 if real else 64, "depth": 2 if tiny else 22, "heads": 16 if real else 2, "dim_head": 64}
        estimator = _new("cosyvoice.flow.DiT.dit.DiT", **sizes, ff_mult=2, mel_dim=80, spk_dim=80, static_chunk_size=50)
        ahead = _new(
            f"{encoders}.PreLookaheadLayer", in_channels=80, channels=1024 if real else 48, pre_lookahead_len=3
        )
        name, first = "DiT", {"input_size": 80, "pre_lookahead_layer": ahead}
    else:
        sizes = {"n_blocks": 1 if tiny else 4, "num_mid_blocks": 1 if tiny else 12, "num_heads": 8 if real else 2}
        fixed = {
            "in_channels": 320,
            "out_channels": 80,
            "attention_head_dim": 64,
            "act_fn": "gelu",
            "static_chunk_size": 50,
        }
        estimator = _new(
            "cosyvoice.flow.decoder.CausalConditionalDecoder", channels=[256 if real else 32], **sizes, **fixed
        )
        conformer = _new(
            f"{encoders}.UpsampleConformerEncoder",
            input_size=512,
            output_size=512,
            attention_heads=8,
            linear_units=2048 if real else 64,
            num_blocks=1 if tiny else 6,
            input_layer="linear",
            pos_enc_layer_type="rel_pos_espnet",
            use_cnn_module=False,
            macaron_style=False,
            static_chunk_size=25,
        )
        name, first = "Xvec", {"input_size": 512, "encoder": conformer}
    solver = {"solver": "euler", "t_scheduler": "cosine", "training_cfg_rate": 0.2, "inference_cfg_rate": 0.7}
    decoder = _new(
        "cosyvoice.flow.flow_matching.CausalConditionalCFM",
        in_channels=240,
        spk_emb_dim=80,
        estimator=estimator,
        cfm_params=_new("omegaconf.DictConfig", content=solver),
    )
    return _new(f"cosyvoice.flow.flow.CausalMaskedDiffWith{name}", vocab_size=codes, **first, decoder=decoder)


def _hift(version: int, size: str) -> Json:
    causal, channels, blocks = "Causal" * (version == 3), 512 if size == "real" else 64, 2 if size == "tiny" else 3
    return _new(
        f"cosyvoice.hifigan.generator.{causal}HiFTGenerator",
        base_channels=channels,
        nb_harmonics=8,
        sampling_rate=24_000,
        lrelu_slope=0.1,
        audio_limit=0.99,
        nsf_alpha=0.1,
        nsf_sigma=0.003,
        nsf_voiced_threshold=10,
        istft_params={"n_fft": 16, "hop_len": 4},
        upsample_rates=[8, 5, 3],
        upsample_kernel_sizes=[16, 11, 7],
        resblock_kernel_sizes=[3, 7, 11][-blocks:],
        resblock_dilation_sizes=[[1, 5]] * 2 if size == "tiny" else _DILATIONS,
        source_resblock_kernel_sizes=[7, 7, 11],
        source_resblock_dilation_sizes=[[3]] * 3 if size == "tiny" else _DILATIONS,
        f0_predictor=_new(f"cosyvoice.hifigan.f0_predictor.{causal}ConvRNNF0Predictor", cond_channels=channels),
    )


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def tagged(self, data: Json) -> yaml.Node:
        rest = {key: value for key, value in data.items() if key != CLASS}
        return self.represent_mapping(data.get(CLASS, "tag:yaml.org,2002:map"), rest)

    def text(self, data: str) -> yaml.Node:
        return self.represent_scalar("!ref", data) if data.startswith("<") else self.represent_str(data)


_Dumper.add_representer(dict, _Dumper.tagged)
_Dumper.add_representer(str, _Dumper.text)


def hyperyaml(version: int, size: str) -> str:
    """Only the keys that inference reads."""
    codes, width, qwen = 6561 if size == "real" else 243, language(size)["hidden_size"], "<qwen_pretrain_path>"
    llm = _new(
        f"cosyvoice.llm.llm.{'CosyVoice3LM' if version == 3 else 'Qwen2LM'}",
        llm_input_size=width,
        llm_output_size=width,
        speech_token_size=codes,
        llm=_new("cosyvoice.llm.llm.Qwen2Encoder", pretrain_path=qwen),
        sampling=_function("cosyvoice.utils.common.ras_sampling", top_p=0.8, top_k=25, win_size=10, tau_r=0.1),
    )
    mel: Json = {"n_fft": 1920, "num_mels": 80, "hop_size": 480, "win_size": 1920, "center": False}
    mel |= {"fmin": 0, "fmax": None if version == 3 else 8000}
    tokenizer = {"token_path": qwen, "skip_special_tokens": True, "version": f"cosyvoice{version}"}
    values = {
        "sample_rate": 24_000,
        "qwen_pretrain_path": "",
        "allowed_special": "all",
        "llm": llm,
        "flow": _flow(version, size, codes),
        "hift": _hift(version, size),
        "get_tokenizer": _function("cosyvoice.tokenizer.tokenizer.get_qwen_tokenizer", **tokenizer),
        "feat_extractor": _function("matcha.utils.audio.mel_spectrogram", **mel, sampling_rate="<sample_rate>"),
    }
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False)
