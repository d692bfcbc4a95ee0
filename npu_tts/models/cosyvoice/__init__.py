"""CosyVoice 2 and 3: a Qwen2.5 language model makes 25 tokens a second, a flow turns them into mel, and HiFT sounds it.

This file registers the port, so it imports no torch.
"""

from pathlib import Path

from npu_tts.config.ports import Port, Release
from npu_tts.models.cosyvoice import layout

FLOW_STEPS = 10
# The flow's cache has so many pages for each slot, and so many more for all. A page holds 2.56 s.
PAGES_A_SLOT, MORE_PAGES = 2, 10
_SCRATCH_PAGES = 4  # what the pages for values that are not kept add up to


def _release(version: int, hub_id: str, parameters: int, vocoder_parameters: int, page_values: int) -> Release:
    names = *layout.WEIGHTS, layout.SPEAKER_MODEL, layout.speech_tokenizer(version), f"{layout.LANGUAGE}/config.json"
    return Release(
        hub_id,
        parameters,
        vocoder_parameters,
        kv_values=6_144,
        frame_rate=25.0,
        files=(*((name,) for name in names), (f"{layout.LANGUAGE}/vocab.json", f"{layout.LANGUAGE}/tokenizer.json")),
        clones=True,
        needs="ref_audio",
        slot_values=PAGES_A_SLOT * page_values,
        shared_values=(MORE_PAGES + _SCRATCH_PAGES) * page_values,
        foreign_pipeline="cosyvoice3" if version == 3 else None,
    )


RELEASES = {
    2: _release(2, "FunAudioLLM/CosyVoice2-0.5B", 618_353_172, 20_821_295, 169_312_256),
    3: _release(3, "FunAudioLLM/Fun-CosyVoice3-0.5B-2512", 838_405_600, 20_779_887, 120_586_240),
}


def _finds(path: Path) -> Release | None:
    return RELEASES.get(layout.version_of(path) or 0)


PORT = Port(
    name="cosyvoice",
    title="CosyVoice",
    family="npu_tts.models.cosyvoice.family:FAMILY",
    releases=tuple(RELEASES.values()),
    finds=_finds,
    found_by=tuple(map(layout.yaml_name, layout.VERSIONS)),
    check=layout.read_yaml,
    check_tensors="npu_tts.models.cosyvoice.family:check_tensors",
    adapter="npu_tts.models.cosyvoice.adapter:CosyAdapter",
    options={"flow_steps": range(1, 33)},
)
