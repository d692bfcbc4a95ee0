"""The arguments of the second try, on the safe profile. A config file loses its tuning, and keeps its other keys."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from npu_tts.config import bundled, document, models
from npu_tts.config.document import Place, Section, plain
from npu_tts.config.omni import Flags, Overrides, deployment, options, schema
from npu_tts.config.omni.effective import PARALLEL_SIZES, devices_of
from npu_tts.config.omni.flags import FILE_KEYS
from npu_tts.config.omni.startup import files_in
from npu_tts.config.stock_pipelines import RUNTIME_CONFIG
from npu_tts.errors import InputError, NpuTtsError
from npu_tts.options import HF_OVERRIDES, Options
from npu_tts.platform import releases
from npu_tts.platform.model_files import adapter_in
from npu_tts.supervisor import arguments, preflight

# The keys for speed and memory. One of them may have caused the failure, and the safe profile has its own values.
_TUNING = (
    *("pipeline", "async_chunk", "model_runner", "edges", "cuda_mps", "active_stream_window", "worker_cls", "dtype"),
    *("devices", "num_replicas", *PARALLEL_SIZES, "distributed_executor_backend", "output_connectors"),
    *("input_connectors", "max_num_seqs", "max_batch_size", "max_model_len", "max_num_batched_tokens"),
    *("gpu_memory_utilization", "kv_cache_memory_bytes", "kv_cache_dtype", "enforce_eager", "compilation_config"),
    *("async_scheduling", "enable_prefix_caching", "enable_chunked_prefill", "additional_config"),
)


@dataclass(frozen=True)
class Fallback:
    """It is made before the first try, so that it holds the config file as the server read it."""

    model_name: str
    args: Sequence[str]
    file: deployment.Deployment | None
    unreadable: InputError | None = None

    @classmethod
    def of(cls, model_name: str, args: Sequence[str]) -> "Fallback":
        path = next(map(bundled.locate, files_in(arguments.settings_of(args))), None)
        try:
            release = preflight.release() or releases.MAIN
            file = deployment.load(document.read(path), release) if path and path.exists() else None
        except InputError as error:
            return cls(model_name, args, None, error)
        return cls(model_name, args, file)

    def prepare(self, overrides: Overrides, folder: Path) -> tuple[list[str], Overrides]:
        """Writes any file that it needs into `folder`. Raises NpuTtsError if a setting would be lost."""
        if self.unreadable:
            raise NpuTtsError(f"The settings of your config file cannot be carried over: {self.unreadable}")
        settings = arguments.settings_of(self.args)
        model = preflight.known(self.model_name, settings)
        file = None if self.file and model and bundled.original(self.file.files[0], model) else self.file
        first = file.stages.get(0) if file else None
        if first and first.pick(("devices", "num_replicas")) and type(first.get("num_replicas", 1)) is int:
            overrides = replace(overrides, devices=tuple(dict.fromkeys(devices_of(first) or overrides.devices)))
        kept = _kept(file) if file else {}
        if kept and not (model and preflight.plugin_is_on()):
            raise NpuTtsError("The safe profile is not in effect for this server, and would lose your config file.")

        first_stage = (first or Section(Place(""))).under(Flags.among(arguments.typed(settings)).of(0), deep=True)
        if Options.of(strict=first_stage.section("hf_overrides").get("strict")).strict:
            raise NpuTtsError("The option `strict` forbids any slower path, and so the safe profile too.")
        trusts = first_stage.get("trust_remote_code") or (file and file.top.get("trust_remote_code"))
        if model and self._needs_our_pipeline(model, settings, first_stage, bool(trusts)):
            stages = [stage for stage in kept.get("stages", ()) if stage["stage_id"] == 0]
            kept |= {"pipeline": model.kind.ours, "stages": stages}
        args = arguments.without(self.args, *FILE_KEYS)
        if model and len(model.kind.architectures) > 1 and "pipeline" not in kept:
            # A flag applies to every stage. Stock's vocoder counts codes, not frames, and crashes on a longer chunk.
            args = arguments.without(args, "max_model_len", "max_num_batched_tokens")
        if kept:
            (folder / "safe.yaml").write_text(yaml.safe_dump(kept, sort_keys=False))
            args += ["--stage-configs-path" if "stage_args" in kept else "--deploy-config", str(folder / "safe.yaml")]
        elif files_in(arguments.settings_of(args)):  # named in vLLM's --config file, which the command line overrides
            args += [f"--{key.replace('_', '-')}=" for key in FILE_KEYS if settings.get(key)]
        if not trusts and "trust_remote_code" not in settings:  # the stock stages' configs turn it on
            args.append("--no-trust-remote-code")
        return args, replace(overrides, profile="safe")

    def _needs_our_pipeline(
        self, model: models.Model, settings: dict[str, Any], first_stage: Section, trusts: bool
    ) -> bool:
        """Whether the stock stages cannot serve these settings, so that our pipeline must run without fast paths.

        The stock stages merge few adapters and know no dictionary. They also run a tokenizer's own code, whatever
        `trust_remote_code` says.
        """
        release, folder = preflight.release() or releases.MAIN, preflight.folder_of(self.model_name, settings)
        configs = (models.reader(folder)(name) for name in ("config.json", "tokenizer_config.json")) if folder else ()
        runs_code = not trusts and any(config and "auto_map" in config for config in configs)
        if release not in releases.WITH_OUR_PIPELINE or not preflight.plugin_is_on():
            if runs_code:
                raise NpuTtsError("The safe profile would run the checkpoint's own code. It needs --trust-remote-code.")
            return False
        adapter = options.lora_in(first_stage.section("hf_overrides")) or (folder and adapter_in(folder))
        changed = first_stage.section("hf_overrides").pick(model.port.options or ()).without(options.LORA)
        dictionary = os.environ.get("NPU_TTS_DICTIONARY")
        return bool(runs_code or changed or dictionary or (adapter and release not in model.kind.lora_releases))


def _kept(file: deployment.Deployment) -> dict[str, Any]:
    """A partial config, which the plugin completes. A `stage_args` file also keeps its topology."""
    if file.legacy:
        config = plain(file.merged)
        for entry in config["stage_args"]:
            engine = entry.get("engine_args") or {}
            entry["engine_args"] = {key: value for key, value in engine.items() if key not in _TUNING}
        return config
    top = file.top.pick(schema.TOP_LEVEL).without(*_TUNING)
    stages = [{"stage_id": number, **rest} for number, stage in file.stages.items() if (rest := _of_stage(stage))]
    return plain(top) | ({"stages": stages} if stages else {})


def _of_stage(stage: Section) -> dict[str, Any]:
    given = stage.section("hf_overrides")
    hf_overrides = plain(given.without(*HF_OVERRIDES, RUNTIME_CONFIG))
    if lora := options.lora_in(given):
        hf_overrides[options.LORA] = lora
    kept = stage.without(*_TUNING, "hf_overrides")
    if "${" in str(stage.get("devices")):  # only the server can tell which those are
        kept = kept.under(stage.pick(("devices", "num_replicas")))
    return plain(kept) | ({"hf_overrides": hf_overrides} if hf_overrides else {})
