"""What ports share whose language model is followed by flow matching over blocks of tokens, and by HiFT."""

from npu_tts.models.flow.calls import Call, Piece, Utterance
from npu_tts.models.flow.decoder import FlowDecoder
from npu_tts.models.flow.solver import FlowModel, FlowRoom

__all__ = ["Call", "FlowDecoder", "FlowModel", "FlowRoom", "Piece", "Utterance"]
