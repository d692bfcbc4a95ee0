"""A model with no weights, which hums a note for each byte of its text. Copy it to start a port."""

from npu_tts.config.ports import Port, Release

_RELEASE = Release("example/hum", parameters=0, vocoder_parameters=0, kv_values=0, frame_rate=12.5)

PORT = Port(
    name="hum",
    title="Hum",
    family="hum_tts.model:FAMILY",
    releases=(_RELEASE,),
    describes=lambda read: _RELEASE if (read("config.json") or {}).get("hums") else None,
)
