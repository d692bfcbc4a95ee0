"""Small random ONNX models, with the inputs and outputs of the released speech tokenizer and speaker model."""

import math

from onnx import NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper
from torch import Tensor

from npu_tts.models.cosyvoice import layout
from npu_tts.models.cosyvoice.config import Config
from npu_tts.models.random_weights import normal

_FLOAT, _INT = TensorProto.FLOAT, TensorProto.INT32


def _model(nodes: list[NodeProto], inputs: list[ValueInfoProto], output: ValueInfoProto, weight: Tensor) -> bytes:
    graph = helper.make_graph(nodes, "random", inputs, [output], [numpy_helper.from_array(weight.numpy(), "weight")])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 14)], ir_version=8).SerializeToString()


def onnx_models(config: Config, seed: int) -> dict[str, bytes]:
    """The content of each file. The tokenizer's filters have no mean over time, so its tokens vary."""
    value, node, width = helper.make_tensor_value_info, helper.make_node, config.flow.spk_embed_dim
    filters = normal("speech tokenizer", (min(config.codes, 243), 128, 3), seed)
    tokenizer = _model(
        [
            node("Conv", ["feats", "weight"], ["scores"], strides=[4], pads=[1, 1]),
            node("ArgMax", ["scores"], ["ids"], axis=1, keepdims=0),
            node("Cast", ["ids"], ["indices"], to=_INT),
        ],
        [value("feats", _FLOAT, [1, 128, "frames"]), value("feats_length", _INT, [1])],
        value("indices", _INT, [1, "tokens"]),
        filters - filters.mean(2, keepdim=True),
    )
    speaker = _model(
        [
            node("MatMul", ["input", "weight"], ["mixed"]),
            node("Sin", ["mixed"], ["bent"]),
            node("ReduceMean", ["bent"], ["output"], axes=[1], keepdims=0),
        ],
        [value("input", _FLOAT, [1, "frames", 80])],
        value("output", _FLOAT, [1, width]),
        normal("speaker model", (80, width), seed) / math.sqrt(80),
    )
    return {layout.speech_tokenizer(config.version): tokenizer, layout.SPEAKER_MODEL: speaker}
