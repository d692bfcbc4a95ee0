"""sglang-omni files that the tests share, each with the finding that it must get."""

import copy
import random

import yaml

from npu_tts.config import sglang
from npu_tts.config.document import parse, plain
from npu_tts.platform.hardware import named

MODELS = {
    "qwen": ("Qwen3TTSPipelineConfig", "Qwen/Qwen3-TTS-12Hz-1.7B-Base"),
    "dots": ("DotsTTSPipelineConfig", "dots-studio/dots.tts-mf"),
    "moss": ("MossTTSPipelineConfig", "OpenMOSS-Team/MOSS-TTS-v1.5"),
    "local": ("MossTTSLocalPipelineConfig", "OpenMOSS-Team/MOSS-TTS-Local-Transformer-v1.5"),
    "s2": ("S2ProPipelineConfig", "fishaudio/s2-pro"),
    "voxtral": ("VoxtralTTSPipelineConfig", "mistralai/Voxtral-4B-TTS-2603"),
    "zonos": ("Zonos2PipelineConfig", "Zyphra/zonos2"),
    "higgs": ("HiggsTtsPipelineConfig", "bosonai/higgs-audio-v3-tts-4b"),
}
HUB_IDS = [hub_id for _, hub_id in MODELS.values()] + ["Qwen/Qwen3-TTS-12Hz-0.6B-Base", "rednote-hilab/dots.tts-soar"]


def file(model, body=""):
    return "config_cls: {}\nmodel_path: {}\n{}\n".format(*MODELS[model], body)


def stage(model, name, body, rest=""):
    return file(model, f"stages:\n  {name}: {{{body}}}\n{rest}")


def engine(model, body, rest=""):
    return stage(model, {"dots": "latent_engine", "voxtral": "tts_generation"}.get(model, "tts_engine"), body, rest)


def lint(text, hardware="910B", model=None):
    return sglang.lint(
        parse(text, "f.yaml"), model, named(hardware) if isinstance(hardware, str) else hardware, "0.1.9"
    )


def faults(*args):
    return [finding for finding in lint(*args) if finding.severity != "note"]


def shared(*entries):
    return "shared:\n" + "".join(f"  - {{{entry}}}\n" for entry in entries)


CLEAN = [
    file("qwen"),
    file("voxtral", "stages:\nshared:"),
    engine("higgs", "gpu_memory_fraction: 0.7, factory: {max_new_tokens: 7500}"),
    engine("higgs", "gpu_memory_fraction: '0.77', factory.max_new_tokens: '3000'"),
    engine("zonos", "factory: {fp8: false, mem_fraction_static: 0.85}"),
    engine("zonos", "factory: {fp8: 'False'}, engine: {mem_fraction_static: 0.7}"),
    engine("zonos", "factory: {fp8: none, server_args_overrides: {mem_fraction_static: 0.7}}"),
    engine("qwen", "engine: null, comm: null, env: {OMP_NUM_THREADS: '4'}"),
    engine("qwen", "engine: {kv_cache_bytes: 4GiB, disable_cuda_graph: 'yes', max_queued_requests: 9}"),
    engine("qwen", "gpu: [1, 2], tp_size: 2, process: talker"),
    engine("s2", "factory: {max_new_tokens: 3000}"),
    engine("dots", "factory: {max_generate_length: 750}"),
    file("qwen", "processes: {pipeline: {num_replicas: 2, replica_devices: '0, 1'}}\nmps: 'off'"),
    file("qwen", "stages.tts_engine.engine.max_running_requests: 8"),
    stage("qwen", "vocoder", "factory: &f {dtype: float16}", "  tts_engine: {factory: *f}"),
    file("qwen", shared("select: {exclude: [preprocessing]}, gpu: 1", "select: {engine: true}, gpu: 1")),
    # `stages` wins over `shared`, whichever comes first.
    engine(
        "zonos",
        "factory: {fp8: false}",
        shared("select: {engine: true}, factory: {fp8: true, mem_fraction_static: 0.8}"),
    ),
    file("higgs", shared("select: {stages: [tts_engine]}, gpu_memory_fraction: 0.6, factory: {max_new_tokens: 4000}")),
]

# The file, the rule, the key. sglang-omni refuses each of these before it needs a card.
REFUSED = [
    ("config_cls: HiggsTTSPipelineConfig\nmodel_path: x\n", "unknown-class", "config_cls"),
    ("model_path: Zyphra/zonos2\n", "unknown-class", "config_cls"),
    ("config_cls: Qwen3TTSPipelineConfig\n", "bad-value", "model_path"),
    (file("qwen", "relay_backend: shm"), "unknown-key", "relay_backend"),
    (file("qwen", "runtime_overrides: {tts_engine: {}}"), "unknown-key", "runtime_overrides"),
    (file("voxtral", "entry_stage: preprocessing"), "unknown-key", "entry_stage"),
    (file("qwen", "audio_chunking: {max_audio_clip_s: 9}"), "unknown-key", "audio_chunking"),
    (stage("voxtral", "tts_engine", "gpu: 0"), "unknown-key", "tts_engine"),
    (stage("qwen", "vocoder", "engine: {}"), "unknown-key", "engine"),
    (engine("zonos", "fp8: false"), "unknown-key", "fp8"),
    (engine("qwen", "mem_fraction_static: 0.5"), "unknown-key", "mem_fraction_static"),
    (engine("qwen", "next: vocoder"), "unknown-key", "next"),
    (file("qwen", shared("select: {engine: false}, engine: {cpu_offload_gb: 1}")), "unknown-key", "engine"),
    (file("qwen", "stages:\n  - name: tts_engine"), "bad-value", "stages"),
    (file("qwen", "stages:\n  vocoder:"), "bad-value", "vocoder"),
    (file("qwen", "mps: off"), "bad-value", "mps"),
    (file("local", "vocoder_cuda_graph_frames: []"), "bad-value", "vocoder_cuda_graph_frames"),
    (engine("qwen", "env: {OMP_NUM_THREADS: 4}"), "bad-value", "OMP_NUM_THREADS"),
    (engine("qwen", "engine: {mem_fraction_static: 1}"), "bad-value", "mem_fraction_static"),
    (engine("qwen", "engine: {kv_cache_bytes: 4GB}"), "bad-value", "kv_cache_bytes"),
    (engine("higgs", "factory: {max_new_tokens: 7500.0}"), "bad-value", "max_new_tokens"),
    (engine("higgs", "gpu_memory_fraction: true"), "bad-value", "gpu_memory_fraction"),
    (file("qwen", "shared: {gpu: 1}"), "bad-selector", "shared"),
    (file("qwen", shared("select: {engine: true}")), "bad-selector", "shared"),
    (file("qwen", shared("select: {role: ar}, gpu: 1")), "bad-selector", "role"),
    (file("qwen", shared("select: {stages: [talker]}, gpu: 1")), "bad-selector", "stages"),
    (file("qwen", shared("select: {engine: true, exclude: [tts_engine]}, gpu: 1")), "bad-selector", "select"),
    (file("qwen", shared("select: {engine: false}, gpu: 0", "select: {engine: true}, gpu: 1")), "set-twice", "gpu"),
    (stage("qwen", "vocoder", "env: &e {A: b}", "  tts_engine: {env: {<<: *e}}"), "merge-key", "<<"),
    (engine("qwen", "factory: {max_new_tokens: 4096}"), "unknown-factory-key", "max_new_tokens"),
    (engine("higgs", "factory: {dtype: float16}"), "unknown-factory-key", "dtype"),
    (engine("higgs", "factory: {gpu_id: 1}"), "unknown-factory-key", "gpu_id"),
    (engine("dots", "factory: {num_steps: many}"), "bad-factory-value", "num_steps"),
    (engine("qwen", "engine: {kv_cache_bytes: 4GiB, mem_fraction_static: 0.5}"), "two-budgets", "kv_cache_bytes"),
    (stage("s2", "preprocessing", "gpu_memory_fraction: 0.1"), "two-budgets", "total_reserve_bytes"),
    (engine("qwen", "tp_size: 2"), "tensor-parallel", "gpu"),
    (engine("qwen", "tp_size: 2, gpu: [0, 1]"), "tensor-parallel", "tp_size"),
    (engine("dots", "tp_size: 2, gpu: [1, 2], process: p"), "tensor-parallel", "tp_size"),
    (stage("qwen", "vocoder", "gpu: 1"), "process-layout", "gpu"),
    (stage("moss", "preprocessing", "process: front"), "process-layout", "process"),
    (stage("s2", "preprocessing", "process: pipeline"), "process-layout", "process"),
    (file("qwen", "processes: {tts_engine: {num_replicas: 2}}"), "replicas", "tts_engine"),
    (file("qwen", "processes: {pipeline: {num_replicas: 2}}"), "replicas", "replica_devices"),
    (stage("qwen", "vocoder", "process: vocoder"), "undeclared-share", "gpu_memory_fraction"),
    (file("s2", "processes: {pipeline: {replica_devices: [0]}}"), "undeclared-share", "gpu_memory_fraction"),
    (engine("higgs", "gpu_memory_fraction: 0.9"), "shares-over-limit", "gpu_memory_fraction"),
    (engine("local", "engine: {mem_fraction_static: 0.7}"), "share-not-kept", "mem_fraction_static"),
    (stage("higgs", "vocoder", "factory: {device: cuda}"), "wrong-device", "device"),
    (engine("qwen", "factory: {device: 'npu:1'}"), "wrong-device", "device"),
    (engine("qwen", "engine: {enable_torch_compile: true}"), "unsupported-setting", "enable_torch_compile"),
    (engine("higgs", "factory: {stream_stride: 25}"), "stages-disagree", "stream_stride"),
    (stage("dots", "vocoder", "factory: {stream_slots: 4}"), "stages-disagree", "stream_slots"),
    (stage("dots", "preprocessing", "factory: {num_steps: 10}"), "stages-disagree", "num_steps"),
]

_SLIPS = [None, True, 0, -1, 2, 0.5, 1.5, 5000, float("nan"), "", "x", "none", "0.3", [], [0], [[1]], {}, {"a": 1}]


def _slots(value):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield value, key
        yield from _slots(item)


def mutations(texts, count, seed, slips=()):
    """Files with a value of another type, a key gone or renamed, or a setting copied to another place."""
    chance, trees = random.Random(seed), [yaml.safe_load(text) for text in texts]
    everything = [(key, parent[key]) for parent, key in _slots(trees) if isinstance(key, str) and key != "config_cls"]
    for _ in range(count):
        tree = plain(chance.choice(trees))
        for _ in range(chance.randint(1, 2)):
            parent, key = chance.choice(list(_slots(tree))[1:] or [(tree, "config_cls")])
            roll = chance.random()
            if roll < 0.55 or isinstance(parent, list):
                parent[key] = copy.deepcopy(chance.choice([*_SLIPS, *slips]))
            elif roll < 0.7:
                moved = parent.pop(key, None)
                if roll < 0.62:
                    parent[chance.choice([7, None, "", "a.b", f"{key}.x", f"{key}s"])] = moved
            else:
                parent.update([copy.deepcopy(chance.choice(everything))])
        yield yaml.dump(tree, Dumper=yaml.CSafeDumper, sort_keys=False)
