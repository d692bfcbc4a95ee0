"""Rules for graph modes and eager flags. The right values differ by release."""

from npu_tts.config.findings import Findings, error, warning
from npu_tts.config.omni.effective import EffectiveConfig, compilation, graph_mode
from npu_tts.config.omni.rules.base import issue_url, rule
from npu_tts.config.omni.stock import GRAPHED_TALKER
from npu_tts.config.stock_pipelines import QWEN3_TTS, VOXCPM, VOXCPM2
from npu_tts.platform import variables
from npu_tts.platform.releases import before, since

_MODES = "NONE", "PIECEWISE", "FULL", "FULL_DECODE_ONLY", "FULL_AND_PIECEWISE"
_PIECEWISE = "Set compilation_config: {cudagraph_mode: PIECEWISE} on stage 0."
_NESTED = range(24, 30)  # in these releases the predictor replays its own graph even during a capture


@rule(issue_url(1600), before(GRAPHED_TALKER.start))
def talker_graphs(cfg: EffectiveConfig) -> Findings:
    for talker in cfg.stage(0, QWEN3_TTS):
        if graph_mode(talker) != "NONE":
            message = "enforce_eager is not true on stage 0. Before 0.24 the server starts, but every request hangs."
            yield error(talker, "enforce_eager", message, "Set enforce_eager: true on stage 0.")


@rule("vllm_omni/deploy/qwen3_tts.yaml", GRAPHED_TALKER)
def eager_talker(cfg: EffectiveConfig) -> Findings:
    for talker in cfg.stage(0, QWEN3_TTS):
        if graph_mode(talker) == "NONE" and cfg.hardware.chip.family.many_graphs:
            key = "enforce_eager" if talker.get("enforce_eager") else "cudagraph_mode"
            section = talker if key == "enforce_eager" else compilation(talker)
            message = f"{key} keeps the talker eager, so the card waits for its host. From 0.24 it can use graphs."
            yield warning(section, key, message, f"Set enforce_eager: false. {_PIECEWISE}")


@rule(issue_url(6639), GRAPHED_TALKER)
def full_graph(cfg: EffectiveConfig) -> Findings:
    for talker in cfg.stage(0, QWEN3_TTS):
        mode = graph_mode(talker)
        if mode is not None and not mode.startswith("FULL"):
            continue
        said = f"cudagraph_mode is {mode}" if mode else "cudagraph_mode is not set, and vLLM's default has full graphs"
        if cfg.release in _NESTED and (mode or cfg.release >= 26):  # 0.24's own file leaves it unset
            message = f"{said}. The code predictor then replays its graph inside a capture, and the start fails."
            yield error(compilation(talker), "cudagraph_mode", message, _PIECEWISE)
        else:
            message = f"{said}. On an NPU those can fail at the start, or hang in the talker's attention."
            yield warning(compilation(talker), "cudagraph_mode", message, _PIECEWISE)


@rule(issue_url(3218))
def vocoder_graphs(cfg: EffectiveConfig) -> Findings:
    for vocoder in cfg.stage(1, QWEN3_TTS):
        mode, fix = graph_mode(vocoder), "Set enforce_eager: true on stage 1."
        said = "enforce_eager is not true on stage 1"
        if mode != "NONE" and cfg.release < 22:
            message = f"{said}, so a graph's padding reaches the vocoder and corrupts the audio."
            yield error(vocoder, "enforce_eager", message, fix)
        elif mode != "NONE" and (mode != "PIECEWISE" or cfg.release < 26):
            message = f"{said}, and upstream does not run this graph mode on an NPU. It may fail, or corrupt the audio."
            yield warning(vocoder, "enforce_eager", message, fix)


@rule(issue_url(7207))
def voxcpm_graphs(cfg: EffectiveConfig) -> Findings:
    for stage in (*cfg.stage(0, VOXCPM2), *cfg.stage(0, VOXCPM), *cfg.stage(1, VOXCPM)):
        if graph_mode(stage) != "NONE":
            message = "enforce_eager is not true. Stock VoxCPM has run on an NPU in eager mode only, so it may fail."
            yield warning(stage, "enforce_eager", message, "Set it to true. Our pipeline does support graphs.")


@rule("vllm/config/compilation.py")
def unknown_graph_mode(cfg: EffectiveConfig) -> Findings:
    for stage in cfg.stages.values():
        if (mode := graph_mode(stage)) not in (None, *_MODES):
            message = f"cudagraph_mode {mode} does not exist, so the start fails."
            yield error(compilation(stage), "cudagraph_mode", message, f"Use one of {', '.join(_MODES)}.")


@rule(issue_url(16049, "vllm-ascend"), since(20))
def capture_sizes(cfg: EffectiveConfig) -> Findings:
    for stage in cfg.stages.values():
        sizes, batch = compilation(stage).get("cudagraph_capture_sizes"), stage.get("max_num_seqs", 1)
        listed = sizes if isinstance(sizes, list) else []
        largest = max((size for size in listed if type(size) is int), default=batch)
        if largest < batch and graph_mode(stage) != "NONE":
            message = f"cudagraph_capture_sizes ends at {largest}, so batches up to max_num_seqs ({batch}) run eagerly."
            yield warning(compilation(stage), "cudagraph_capture_sizes", message, f"Add {batch} to it.")


@rule("torch_npu/csrc/core/npu/NPUGraph.cpp", since(22))
def stage_variable(cfg: EffectiveConfig) -> Findings:
    for stage in cfg.stages.values():
        environment, graphed = stage.section("env"), cfg.ours or graph_mode(stage) != "NONE"
        for each in variables.harmful_in(environment):
            report = error if each.fatal and (graphed or not each.about_graphs) else warning
            yield report(environment, each.name, f"With this {each.name}, {each.consequence}.", each.fix)
