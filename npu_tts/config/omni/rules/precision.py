"""Rules for number formats that the chip or the stock model cannot run."""

from npu_tts.config.findings import Findings, error, warning
from npu_tts.config.omni.effective import EffectiveConfig, dtype_of
from npu_tts.config.omni.rules.base import issue_url, rule
from npu_tts.config.stock_pipelines import QWEN3_TTS
from npu_tts.platform import chips

_DTYPES = "auto", "bfloat16", "float16", "float32"


@rule("vllm/config/model.py")
def unknown_dtype(cfg: EffectiveConfig) -> Findings:
    for stage in cfg.stages.values():
        if dtype_of(stage) not in _DTYPES:
            message = f"dtype {stage['dtype']} is not a name that vLLM takes, so the start fails."
            yield error(stage, "dtype", message, f"Use one of {', '.join(_DTYPES)}.")


@rule(issue_url(4283))
def chip_dtype(cfg: EffectiveConfig) -> Findings:
    family = cfg.hardware.chip.family
    for stage_id, stage in cfg.stages.items():
        # On a chip that needs upstream's patches, those patches cast the vocoder to float16.
        recast = stage_id == 1 and cfg.stock(QWEN3_TTS) and cfg.release >= 30 and family.stock == "patched"
        if "bfloat16" not in family.dtypes and dtype_of(stage) in ("auto", "bfloat16") and not recast:
            said = "is bfloat16" if dtype_of(stage) == "bfloat16" else "is left to the checkpoint, which is bfloat16"
            yield error(stage, "dtype", f"dtype {said}. {family.name} has no such operators.", "Set dtype: float16.")


@rule(issue_url(6639))
def talker_dtype(cfg: EffectiveConfig) -> Findings:
    for talker in cfg.stage(0, QWEN3_TTS):
        if dtype_of(talker) in ("float16", "float32") and "bfloat16" in cfg.hardware.chip.family.dtypes:
            message = f"dtype is {dtype_of(talker)}, but the stock talker embeds in bfloat16, so every request fails."
            yield error(talker, "dtype", message, "Set dtype: bfloat16. Only our pipeline supports the other dtypes.")


@rule(issue_url(1526, "vllm-ascend"))
def fp8(cfg: EffectiveConfig) -> Findings:
    chip = cfg.hardware.chip
    for stage in cfg.stages.values():
        for key in stage.pick(("quantization", "quantization_config", "kv_cache_dtype")):
            if chip.family.fp8 or "fp8" not in str(stage[key]).lower():
                continue
            if chip.family is chips.UNKNOWN:
                yield warning(stage, key, f"{key} asks for fp8, which {chip.name} may lack.", "Remove it.")
            else:
                message = f"{key} asks for fp8, which {chip.name} lacks, so the start fails."
                yield error(stage, key, message, "Remove it.")
