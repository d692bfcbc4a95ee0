"""What the reference implementation makes of our random checkpoints. It is not a package, so reference.npz keeps it.

To record it again, install omegaconf and einx, and run this with a clone of SparkAudio/Spark-TTS:

    python -m tests.models.spark_tts.reference CLONE

The file is from its commit 2f1ea90. That code runs unchanged and greedily. Random weights have not learnt in which
order the kinds of token come, so `generate` is told.
"""

import functools
import re
import sys
import tempfile
from pathlib import Path

import numpy as np

from tests.support import write_clip

FILE = Path(__file__).with_name("reference.npz")
FRAMES = 60
TEXT, TRANSCRIPT = "Oli otya? 你好 <b>", "Hmm, so."
CASES = {  # by name: the size, our settings, and the reference's
    "made up": ("tiny", {"voice": "male", "pitch": "high", "speed": "very_low"}, ("male", "high", "very_low")),
    "default": ("deep", {}, ("female", "moderate", "moderate")),
    "voice cloned": ("tiny", {"ref_audio": (1.3, 16000)}, ()),
    "continued": ("tiny", {"ref_audio": (0.62, 24000), "ref_text": TRANSCRIPT}, ()),
    "speaker id": ("tiny", {"voice": "248"}, ()),
    "real size": ("real", {"ref_audio": (0.62, 24000), "ref_text": TRANSCRIPT}, ()),
}
_VOICE = [*[r"bicodec_global_\d+"] * 32, "end_global_token", "start_semantic_token"]
_STYLE = ["start_acoustic_token", r"pitch_value_\d+", r"speed_value_\d+", "end_acoustic_token"]
_ORDER = {  # what follows the last token of a prompt, in their training data
    "end_style_label": [*_STYLE, "start_global_token", *_VOICE],
    "start_global_token": _VOICE,
    "end_global_token": _VOICE[-1:],
}


def settings_of(case, folder):
    settings = dict(CASES[case][1])
    if "ref_audio" in settings:
        settings["ref_audio"] = write_clip(folder / "clip.wav", *settings["ref_audio"])
    return settings


def _keep_order(reference):
    generate, names = reference.model.generate, reference.tokenizer.get_added_vocab()

    @functools.cache
    def matching(pattern):
        return [number for name, number in names.items() if re.fullmatch(pattern, name[2:-2])]

    def ordered(input_ids, **settings):
        order = _ORDER.get(reference.tokenizer.decode(input_ids[0, -1])[2:-2], [])

        def allowed(_, so_far):
            step = len(so_far) - input_ids.shape[1]
            return matching(order[step] if step < len(order) else r"bicodec_semantic_\d+|im_end")

        return generate(input_ids=input_ids, prefix_allowed_tokens_fn=allowed, **settings)

    reference.model.generate = ordered


def _as_sunbird(reference, voice):
    """The fine-tune's own prompt, on the reference's parts."""
    import torch

    prompt = f"<|task_tts|><|start_content|>{voice}: {TEXT}<|end_content|><|start_global_token|>"
    made = reference.tokenizer.decode(
        reference.model.generate(**reference.tokenizer([prompt], return_tensors="pt"), max_new_tokens=500)[0]
    )
    codes = (re.findall(rf"bicodec_{kind}_(\d+)", made) for kind in ("global", "semantic"))
    return reference.audio_tokenizer.detokenize(*(torch.tensor([[*map(int, each)]]) for each in codes))


def _record(reference, case, folder):
    settings, heard = settings_of(case, folder), []
    detokenize = type(reference.audio_tokenizer).detokenize
    reference.audio_tokenizer.detokenize = lambda *codes: (
        heard.extend(codes) or detokenize(reference.audio_tokenizer, *codes)
    )
    if case == "speaker id":
        audio = _as_sunbird(reference, settings["voice"])
    else:
        audio = reference.inference(TEXT, settings.get("ref_audio"), settings.get("ref_text"), *CASES[case][2], top_k=1)
    arrays = {"voice": heard[0].numpy().ravel(), "codes": heard[1].numpy().ravel(), "audio": (audio * 32768).round()}
    if "ref_text" in settings:
        arrays["clip"] = reference.audio_tokenizer.tokenize(settings["ref_audio"])[1].numpy().ravel()
    return {f"{case}/{name}": array.astype(np.int16) for name, array in arrays.items()}


def main(clone):
    from npu_tts.platform.host import hide_unusable_torch_npu

    hide_unusable_torch_npu()
    sys.path.insert(0, clone)
    from cli.SparkTTS import SparkTTS

    from npu_tts.models import make_checkpoint

    arrays = {}
    for size in ("tiny", "deep", "real"):
        with tempfile.TemporaryDirectory() as name:
            make_checkpoint("spark-tts", Path(name), size, frames=FRAMES)
            _keep_order(reference := SparkTTS(name, "cpu"))
            for case in (case for case in CASES if CASES[case][0] == size):
                arrays |= _record(reference, case, Path(name))
    np.savez_compressed(FILE, **arrays)


if __name__ == "__main__":
    main(sys.argv[1])
