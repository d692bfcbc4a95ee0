"""Rules for speech that is cut off, stutters, is noisy, or is slower than it could be."""

from npu_tts.config.document import shown
from npu_tts.config.findings import SHORTEST_CAP_SECONDS, Findings, error, note, warning
from npu_tts.config.omni import chunks, schema
from npu_tts.config.omni.effective import EffectiveConfig
from npu_tts.config.omni.plan import LENGTH
from npu_tts.config.omni.rules.base import issue_url, rule
from npu_tts.config.omni.stock import CODES_PER_FRAME, SAFE_RAMP
from npu_tts.config.stock_pipelines import QWEN3_TTS
from npu_tts.platform.releases import before, since

_VLLM_MAX_TOKENS = 16


@rule("https://github.com/andimarafioti/faster-qwen3-tts/issues/83")
def frame_cap(cfg: EffectiveConfig) -> Findings:
    if cfg.frame_rate is None or 0 not in cfg.stages:
        return
    stage, sampling = cfg.stages[0], cfg.stages[0].section("default_sampling_params")
    caps = [(stage, "max_model_len", stage.get("max_model_len", -1))]
    caps += [] if cfg.ours else [(sampling, "max_tokens", sampling.get("max_tokens", _VLLM_MAX_TOKENS))]
    for section, key, frames in caps:
        if 0 < (seconds := frames / cfg.frame_rate) < SHORTEST_CAP_SECONDS:
            said = f"{key} is {frames}" if key in section else f"{key} is left at vLLM's {frames}"
            outcome = "fails" if cfg.ours else "is cut off, and may be returned as a success"
            message = f"{said}, which is {seconds:.1f} seconds of speech. A longer text {outcome}."
            fix = f"Set it to {LENGTH}, which is {LENGTH / cfg.frame_rate:.0f} seconds."
            yield warning(section, key, message, fix)


@rule("vllm_omni/deploy/qwen3_tts.yaml")
def vocoder_cap(cfg: EffectiveConfig) -> Findings:
    for vocoder in cfg.stage(1, QWEN3_TTS):
        for key in vocoder.pick(["max_model_len", *([] if cfg.streams_chunks else ["max_num_batched_tokens"])]):
            if 0 < (seconds := vocoder[key] / CODES_PER_FRAME / 12.5) < SHORTEST_CAP_SECONDS:
                message = f"{key} on stage 1 holds the codes of {seconds:.1f} seconds of speech. A longer one fails."
                yield warning(vocoder, key, message, f"Set it to {CODES_PER_FRAME * LENGTH}.")


@rule(issue_url(2439), before(28))  # from 0.28 the vocoder keeps its state between chunks
def vocoder_context(cfg: EffectiveConfig) -> Findings:
    key = "codec_left_context_frames"
    if cfg.streams_chunks and (frames := cfg.extra.get(key, 25)) < chunks.CONTEXT:
        message = f"{key} is {frames}, less than the codec's window of {chunks.CONTEXT}, so chunks join with noise."
        yield warning(cfg.extra, key, message, f"Set it to {chunks.CONTEXT}, under the connector's extra.")


@rule(issue_url(4913))
def chunk_gap(cfg: EffectiveConfig) -> Findings:
    planned = chunks.schedule(cfg.extra, cfg.release) if cfg.streams_chunks else None
    if planned and (rtf := chunks.max_rtf(planned[1])) < chunks.NEEDED_RTF:
        key, sizes = planned
        fix = f"Set codec_chunk_ramp: {chunks.ramp()}, or codec_chunk_adaptive: true, under the connector's extra."
        if cfg.release not in SAFE_RAMP:
            fix = "Set initial_codec_chunk_frames to three quarters of codec_chunk_frames, which 0.22 and later read."
        message = (
            f"With this {key}, chunks are {shown(sizes)} frames. The first plays for {sizes[0] * 80} ms, "
            f"and playback has a gap unless the RTF stays under {rtf:.2f}."
        )
        yield warning(cfg.extra, key, message, fix)


@rule("vllm_omni/model_executor/stage_input_processors/chunk_size_utils.py")
def ignored_chunks(cfg: EffectiveConfig) -> Findings:
    for key in cfg.extra.pick(schema.CHUNK_KEYS) if cfg.stock(QWEN3_TTS) else ():
        if cfg.release not in schema.CHUNK_KEYS[key]:
            yield warning(cfg.extra, key, f"{key} is ignored before 0.{schema.CHUNK_KEYS[key][0]}.", "Remove it.")
        elif key == "codec_chunk_ramp" and not chunks.parse_ramp(cfg.extra[key]):
            message = f"{key} is ignored: it must list two or more sizes above 0."
            yield warning(cfg.extra, key, message, f"Write it like {chunks.ramp()}.")


@rule(issue_url(5608), range(26, SAFE_RAMP.start))
def ramp_breaks_rope(cfg: EffectiveConfig) -> Findings:
    sizes = chunks.parse_ramp(cfg.extra.get("codec_chunk_ramp"))
    for vocoder in cfg.stage(1, QWEN3_TTS):
        if sizes and 2 * vocoder.get("max_num_seqs", 64) > min(sizes):
            message = f"codec_chunk_ramp has a chunk of {min(sizes)} frames. A batch of those crashes the fused RoPE."
            fix = "Use initial_codec_chunk_frames, or upgrade to 0.28."
            yield warning(cfg.extra, "codec_chunk_ramp", message, fix)


@rule("vllm_omni/entrypoints/openai/serving_speech.py")
def no_streaming(cfg: EffectiveConfig) -> Findings:
    if cfg.stock(QWEN3_TTS) and not cfg.streams_chunks:
        message = "async_chunk is off, so a streamed request gets no audio until all of it is made."
        yield note(cfg.top, "async_chunk", message, "Set it to true if clients stream.")


@rule(issue_url(4970), since(20))
def default_seed(cfg: EffectiveConfig) -> Findings:
    for talker in cfg.stage(0, QWEN3_TTS):
        sampling = talker.section("default_sampling_params")
        if "seed" in sampling and talker.get("max_num_seqs") != 1:
            message = "A default seed makes the talker sample each row apart, which cost 40% of throughput on a GPU."
            yield warning(sampling, "seed", message, "Remove it. A request can give its own seed.")


@rule(issue_url(3510))
def prefix_caching(cfg: EffectiveConfig) -> Findings:
    key = "enable_prefix_caching"
    for talker in cfg.stage(0, QWEN3_TTS):
        if talker.get(key, True) and cfg.release < 24:
            message = f"{key} is not false. Before 0.24 a repeated request could then give minutes of garbled speech."
            report = error if cfg.release < 22 else warning  # 0.22 has a partial fix
            yield report(talker, key, message, "Set it to false.")
    for vocoder in cfg.stage(1, QWEN3_TTS):
        if vocoder.get(key):
            message = f"{key} is not supported on the vocoder, and may garble the audio."
            yield warning(vocoder, key, message, "Set it to false.")


@rule(issue_url(2323), range(18, 19))
def cloning_fails(cfg: EffectiveConfig) -> Findings:
    if cfg.model and cfg.model.needs == "ref_audio":
        message = "On 0.18 a Base model leaves weights on the CPU, so its first request fails, whatever the config."
        yield note(cfg.top, "model", message, "Upgrade vLLM-Omni.")
