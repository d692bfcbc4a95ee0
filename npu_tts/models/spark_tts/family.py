"""The parts that the engine builds."""

from npu_tts.models.interface import Family
from npu_tts.models.spark_tts import BASE, PORT, TUNED
from npu_tts.models.spark_tts.decoder import SparkDecoder
from npu_tts.models.spark_tts.frontend import OPTIONS, SparkFrontend
from npu_tts.models.spark_tts.prompt import SparkPrompt
from npu_tts.models.spark_tts.synthetic import write_checkpoint

FAMILY = Family(
    name=PORT.name,
    title=PORT.title,
    frontend=SparkFrontend,
    decoder=SparkDecoder,
    prompt=SparkPrompt,
    request_options=OPTIONS,
    releases={BASE.hub_id.partition("/")[2]: "spark-tts", TUNED.hub_id.partition("/")[2]: "spark-salt"},
    synthesise_checkpoint=write_checkpoint,
)
