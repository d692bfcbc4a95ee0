"""The classes that the engine builds for Spark-TTS."""

from pathlib import Path

from npu_tts.models import language
from npu_tts.models.interface import Family
from npu_tts.models.lora import find_adapter
from npu_tts.models.spark_tts import BASE, PORT, TUNED, layout, tensors
from npu_tts.models.spark_tts.config import read_config
from npu_tts.models.spark_tts.decoder import SparkDecoder
from npu_tts.models.spark_tts.frontend import OPTIONS, SparkFrontend
from npu_tts.models.spark_tts.prompt import SparkPrompt
from npu_tts.models.spark_tts.synthetic import write_checkpoint, write_configs


def check_tensors(folder: Path) -> None:
    """The codec is checked only if it is in a local folder."""
    model, codec_root = layout.language_folder(folder), Path(layout.codec_source(folder)).expanduser()
    language.open_weights(model, language.read_config(model), find_adapter(None, folder, model))
    if codec_root.is_dir():
        tensors.open_codec(codec_root, read_config(codec_root))


FAMILY = Family(
    name=PORT.name,
    title=PORT.title,
    frontend=SparkFrontend,
    decoder=SparkDecoder,
    decoder_options=("lora",),
    prompt=SparkPrompt,
    request_options=OPTIONS,
    releases={BASE.hub_id.partition("/")[2]: "spark-tts", TUNED.hub_id.partition("/")[2]: "spark-salt"},
    synthesise_checkpoint=write_checkpoint,
    write_configs=write_configs,
)
