"""Takes the weights out of a voice's .onnx file, and gives them back the names that they had in training.

The graph is never run. Weights are found by their place in it, since the names of its nodes change with the exporter.
"""

import re
from typing import Any, NamedTuple

import numpy as np

from npu_tts.errors import InputError
from npu_tts.models.piper.voice import Voice, require_extra
from npu_tts.platform.model_files import require

MAX_BYTES = 1 << 30  # the largest released voices have a seventh of this
_INPUTS = {"input", "input_lengths", "scales"}  # and "sid", for several speakers
_SEPARABLE = r"convs\.convs_(sep|1x1)\.\d+"
# Each kind of convolution that Piper's VITS has. A voice needs one of each, and may have no other.
_LAYERS = (
    *(rf"enc_p\.encoder\.attn_layers\.\d+\.conv_{x}" for x in "qkvo"),
    *(rf"enc_p\.encoder\.ffn_layers\.\d+\.conv_{n}" for n in (1, 2)),
    r"enc_p\.proj",
    *(
        rf"dp\.{flow}{part}"
        for flow in ("", *(rf"flows\.{n}\." for n in "357"))
        for part in ("pre", "proj", _SEPARABLE)
    ),
    *(
        rf"flow\.flows\.{n}\.{part}"
        for n in "0246"
        for part in ("pre", "post", r"enc\.in_layers\.\d+", r"enc\.res_skip_layers\.\d+")
    ),
    *(rf"dec\.{part}" for part in ("conv_pre", r"ups\.\d+", r"resblocks\.\d+\.convs[12]?\.\d+", "conv_post")),
)
_SPEAKER_LAYERS = (r"dp\.cond", r"dec\.cond", *(rf"flow\.flows\.{n}\.enc\.cond_layer" for n in "0246"))
_UNCHANGED = re.compile(r".*\.(gamma|beta|emb_rel_[kv])|dp\.flows\.0\.m")  # these keep their names in the export


class Contents(NamedTuple):
    arrays: dict[str, np.ndarray]
    dilations: dict[str, int]  # by convolution, as are the strides
    strides: dict[str, int]


class _Graph:
    def __init__(self, model: Any) -> None:
        self.nodes, self._opsets = model.graph.node, {each.domain: each.version for each in model.opset_import}
        self.stored = {tensor.name: tensor for tensor in model.graph.initializer}
        self.producers = {name: node for node in self.nodes for name in node.output}
        self.inputs = {each.name for each in model.graph.input} - self.stored.keys()

    def constant(self, name: str) -> np.ndarray:
        """Return a stored tensor, or compute one from stored tensors. That is needed if weight norm was not folded."""
        from onnx import numpy_helper
        from onnx.reference import ReferenceEvaluator

        if name in self.stored:
            if self.stored[name].external_data:
                raise ValueError(f"{name} is kept in another file")
            return numpy_helper.to_array(self.stored[name])
        node = self.producers[name]
        given = {each: self.constant(each) for each in node.input if each}
        return ReferenceEvaluator(node, opsets=self._opsets).run([name], given)[0]

    def consumer(self, kind: str, given: str) -> tuple[Any, str]:
        """Return the first node of this kind that takes `given`, and its other input."""
        for node in self.nodes:
            if node.op_type == kind and given in node.input:
                return node, next(name for name in node.input if name != given)
        raise ValueError(f"no {kind} takes {given}")


def _contents(graph: _Graph) -> Contents:
    if graph.inputs - {"sid"} != _INPUTS:
        raise ValueError(f"its inputs are {', '.join(sorted(graph.inputs)) or 'none'}")
    arrays = {name: graph.constant(name) for name in (*graph.stored, *graph.producers) if _UNCHANGED.fullmatch(name)}
    dilations, strides = {}, {}
    for node in (node for node in graph.nodes if node.op_type in ("Conv", "ConvTranspose")):
        # A weight loses its name when weight norm is folded, but the bias keeps its name.
        layer, sizes = node.input[-1].rpartition(".")[0], {each.name: each.ints for each in node.attribute}
        arrays |= {
            f"{layer}.{part}": graph.constant(name)
            for part, name in zip(("weight", "bias"), node.input[1:], strict=False)
        }
        dilations[layer], strides[layer] = (sizes.get(name, [1])[0] for name in ("dilations", "strides"))
    expected = _LAYERS + _SPEAKER_LAYERS * ("sid" in graph.inputs)
    if unknown := [layer for layer in strides if not re.fullmatch("|".join(expected), layer)]:
        raise ValueError(f"it has the unknown layer {unknown[0] or '(with no name)'}")
    if lacking := [kind for kind in expected if not any(re.fullmatch(kind, layer) for layer in strides)]:
        raise ValueError("it lacks the layer " + lacking[0].replace(r"\d+", "0").replace("\\", ""))

    # In the export of a single voice, the table of phonemes is the tensor that is called "sid".
    tables = {"enc_p.emb.weight": "input"} | ({"emb_g.weight": "sid"} if "sid" in graph.inputs else {})
    arrays |= {name: graph.constant(graph.consumer("Gather", index)[1]) for name, index in tables.items()}
    shifted, _ = graph.consumer("Sub", "dp.flows.0.m")
    arrays["dp.flows.0.logs"] = -np.log(graph.constant(graph.consumer("Mul", shifted.output[0])[1]))
    return Contents(arrays, dilations, strides)


def read_onnx(voice: Voice) -> Contents:
    require_extra()
    import onnx
    from google.protobuf.message import DecodeError

    file, settings = voice.file, voice.settings
    if (size := require(file).stat().st_size) > MAX_BYTES:
        raise InputError(f"{file} is larger than {MAX_BYTES >> 20} MiB, the limit for a Piper voice.")
    try:
        model = onnx.load_model_from_string(file.read_bytes())
    except DecodeError:
        model = None
    if model is None or not model.opset_import:  # opset_import is stored after the graph, so a truncated file lacks it
        raise InputError(f"{file} is cut short or damaged ({size:,} bytes, and not ONNX). Download it again.")
    try:
        contents = _contents(_Graph(model))
    except (KeyError, RuntimeError, ValueError) as error:
        cause = f"it lacks the weights {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{file} is an ONNX model, but not a Piper voice as Piper exports it: {cause}.") from None

    phonemes, speakers = (len(contents.arrays.get(f"{name}.weight", [0])) for name in ("enc_p.emb", "emb_g"))
    if (last := max(map(max, settings.phoneme_id_map.values()))) >= phonemes:
        raise InputError(f"{file} does not match its .json: it has {phonemes} phonemes, and that has the id {last}.")
    if speakers != max(1, settings.num_speakers):
        raise InputError(f"{file} does not match its .json: it has {speakers} speakers, not {settings.num_speakers}.")
    return contents
