"""Clean configs, to plant one fault in."""

import yaml

from npu_tts.config import document, models, omni
from npu_tts.platform import hardware
from tests.support import ROOT

A2 = hardware.named("910B3")

QWEN = models.find("Qwen/Qwen3-TTS-12Hz-0.6B-CustomVoice")
VOXCPM2 = models.find("openbmb/VoxCPM2")


def _changed(values, changes):
    """None takes a key out."""
    values.update(changes or {})
    for key in [key for key, value in values.items() if value is None]:
        del values[key]


def dump(config, **options):
    return yaml.dump(config, Dumper=yaml.CSafeDumper, **options)


def legacy_text(talker=None, vocoder=None, extra=None, top=None, entry=None, release=18):
    config = omni.resolve(QWEN, A2, release).config
    first, second = config["stage_args"]
    _changed(first["engine_args"], {"gpu_memory_utilization": 0.3} | (talker or {}))
    _changed(second["engine_args"], {"gpu_memory_utilization": 0.2} | (vocoder or {}))
    _changed(config["runtime"]["connectors"]["codes"]["extra"], extra)
    _changed(first, entry)
    _changed(config, top)
    return dump(config)


def deploy_text(release=30, model=QWEN, stock=True, talker=None, vocoder=None, extra=None, top=None, sampling=None):
    config = omni.resolve(model, A2, release, omni.Overrides(stock=stock)).config
    _changed(config["stages"][0].setdefault("default_sampling_params", {}), sampling)
    _changed(config["stages"][0], talker)
    _changed(config["stages"][-1], vocoder)
    if extra:
        _changed(config["connectors"]["codes"]["extra"], extra)
    _changed(config, top)
    return dump(config)


def lint(text, release=30, model=QWEN, cards=A2, flags=None):
    return omni.lint(document.parse(text, "my.yaml"), model, cards, release, flags)


def faults(findings):
    return [(f.rule, f.severity, f.key) for f in findings if f.severity != "note"]


def shipped_config(port, chip):
    return ROOT / "stage_configs" / f"{port}{'_310p' * (chip.family.name == '310P')}.yaml"
