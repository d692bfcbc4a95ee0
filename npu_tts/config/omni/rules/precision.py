"""Rules for number formats that the chip or the stock model cannot run."""

from npu_tts.config.findings import error, warning
from npu_tts.config.omni.case import Case, dtype_of
from npu_tts.config.omni.rules.base import Faults, rule, thread
from npu_tts.config.stock_pipelines import QWEN3_TTS
from npu_tts.platform import chips

_DTYPES = "auto", "bfloat16", "float16", "float32"


@rule("vllm/config/model.py")
def unknown_dtype(case: Case) -> Faults:
    for stage in case.stages.values():
        if dtype_of(stage) not in _DTYPES:
            message = f"dtype {stage['dtype']} is not a name that vLLM takes, so the start fails."
            yield error(stage, "dtype", message, f"Use one of {', '.join(_DTYPES)}.")


@rule(thread(4283))
def chip_dtype(case: Case) -> Faults:
    family = case.hardware.chip.family
    for stage_id, stage in case.stages.items():
        # On a chip that needs upstream's patches, those patches cast the vocoder to float16.
        recast = stage_id == 1 and case.stock(QWEN3_TTS) and case.release >= 30 and family.stock == "patched"
        if "bfloat16" not in family.dtypes and dtype_of(stage) in ("auto", "bfloat16") and not recast:
            said = "is bfloat16" if dtype_of(stage) == "bfloat16" else "is left to the checkpoint, which is bfloat16"
            yield error(stage, "dtype", f"dtype {said}. {family.name} has no such operators.", "Set dtype: float16.")


@rule(thread(6639))
def talker_dtype(case: Case) -> Faults:
    for talker in case.stage(0, QWEN3_TTS):
        if dtype_of(talker) in ("float16", "float32") and "bfloat16" in case.hardware.chip.family.dtypes:
            message = f"dtype is {dtype_of(talker)}, but the stock talker embeds in bfloat16, so every request fails."
            yield error(talker, "dtype", message, "Set dtype: bfloat16. Only our pipeline supports the other dtypes.")


@rule(thread(1526, "vllm-ascend"))
def fp8(case: Case) -> Faults:
    chip = case.hardware.chip
    for stage in case.stages.values():
        for key in stage.pick(("quantization", "quantization_config", "kv_cache_dtype")):
            if chip.family.fp8 or "fp8" not in str(stage[key]).lower():
                continue
            if chip.family is chips.UNKNOWN:
                yield warning(stage, key, f"{key} asks for fp8, which {chip.name} may lack.", "Remove it.")
            else:
                message = f"{key} asks for fp8, which {chip.name} lacks, so the start fails."
                yield error(stage, key, message, "Remove it.")
