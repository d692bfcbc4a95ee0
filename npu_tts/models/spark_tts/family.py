"""The parts that the engine builds."""

from pathlib import Path

from npu_tts.models import language
from npu_tts.models.interface import Family
from npu_tts.models.lora import find_adapter
from npu_tts.models.spark_tts import BASE, PORT, TUNED, layout, tensors
from npu_tts.models.spark_tts.config import read_config
from npu_tts.models.spark_tts.decoder import SparkDecoder
from npu_tts.models.spark_tts.frontend import OPTIONS, SparkFrontend
from npu_tts.models.spark_tts.prompt import SparkPrompt
from npu_tts.models.spark_tts.synthetic import write_checkpoint


def check_tensors(folder: Path) -> None:
    """It downloads no codec."""
    model, home = layout.language_folder(folder), Path(layout.home_of(folder)).expanduser()
    language.open_weights(model, language.read_config(model), find_adapter(None, folder, model))
    if home.is_dir():
        tensors.open_codec(home, read_config(home))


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
)
