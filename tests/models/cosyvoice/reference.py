"""What the reference implementation makes of our random checkpoints. It is not a package, so reference.npz keeps it.

To record it again, take a clone of FunAudioLLM/CosyVoice with its submodule, and the versions of transformers,
diffusers, x-transformers, conformer, HyperPyYAML, omegaconf, inflect and openai-whisper that it pins. Then run:

    python -O -m tests.models.cosyvoice.reference record CLONE [SIZE...]
    npu-tts dry-run --cuda -- python -O -m tests.models.cosyvoice.reference count CLONE FOLDER...

The file is from its commit ace7c47. `-O` drops its check for a token id that only the real vocabulary has. Its code
runs unchanged, except that each draw takes the likeliest token and that HiFT gets our noise.

Each case has three recordings. "whole" is `stream=False`. "causal" is the same with the flow's streaming mask. "live"
is `stream=True` without its last chunk, for which the reference drops that mask.
"""

import functools
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

from tests.support import write_clip

FILE = Path(__file__).with_name("reference.npz")
FRAMES = 100
EVERY = 13  # the file keeps one sample in so many, and the same share of the mel
TEXT, TRANSCRIPT, INSTRUCTION = "Hi[breath] 你好[j][ǐ]", "Hmm, so.", "Be calm."
_SYSTEM, _END = "You are a helpful assistant.", "<|endofprompt|>"
CASES = {  # by name: the size, and our settings. A clip is its seconds and its rate
    "zero-shot": ("tiny", {"ref_audio": (1.3, 16000), "ref_text": TRANSCRIPT}),
    "cross-lingual": ("tiny", {"ref_audio": (3.43, 44100)}),
    "instructed": ("tiny", {"ref_audio": (0.62, 24000), "instruct": INSTRUCTION}),
    "saved clip": ("tiny", {"voice": "ada"}),
    "saved embedding": ("tiny", {"voice": "bo"}),
    "long pauses": ("pausing", {"voice": "bo"}),
    "real depth": ("deep", {"ref_audio": (1.3, 16000), "ref_text": TRANSCRIPT}),
    "real size": ("real", {"ref_audio": (1.3, 16000), "ref_text": TRANSCRIPT}),
}
UNCLEAN = ("Hello there", "你 好 world wide，", "（一）【二】m²——三\n四！", " Is it? ")


def settings_of(case, folder):
    settings = dict(CASES[case][1])
    if "ref_audio" in settings:
        settings["ref_audio"] = write_clip(folder / "clip.wav", *settings["ref_audio"])
    return settings


def pausing(tiny, folder):
    """A copy whose likeliest tokens are those that version 3 takes for a pause."""
    import torch

    from npu_tts.models.random_weights import CONSTANT

    llm = torch.load(shutil.copytree(tiny, folder) / "llm.pt")
    llm["llm_decoder.weight"][[1, 2, 28, 29, 55]] *= 0.2
    llm["llm_decoder.weight"][[1, 2, 28, 29, 55], CONSTANT] = 115
    torch.save(llm, folder / "llm.pt")
    return folder


def _call(reference, version, settings, stream):
    system, clip = (_SYSTEM + _END) * (version == 3), str(settings.get("ref_audio"))
    common = {"stream": stream, "text_frontend": False}
    if "ref_text" in settings:
        return reference.inference_zero_shot(TEXT, system + TRANSCRIPT, clip, **common)
    if "instruct" in settings:
        return reference.inference_instruct2(TEXT, f"{_SYSTEM} " * (version == 3) + INSTRUCTION + _END, clip, **common)
    if "ref_audio" in settings:
        return reference.inference_cross_lingual(system + TEXT, clip, **common)
    if settings["voice"] == "ada":
        return reference.inference_zero_shot(TEXT, "", "", zero_shot_spk_id="ada", **common)
    return reference.inference_sft(system + TEXT, "bo", **common)


def _record(reference, version, case, folder):
    settings, flow, arrays = settings_of(case, folder), reference.model.flow, {}
    for kind in ("whole", "causal", "live"):
        calls = []

        def inference(kind=kind, calls=calls, **given):
            made = type(flow).inference(flow, **given | ({"streaming": True} if kind == "causal" else {}))
            calls.append((given["token"][0].numpy(), made[0][0].T.numpy()))
            return made

        flow.inference, reference.model.token_hop_len = inference, 25
        chunks = [each["tts_speech"][0].numpy() for each in _call(reference, version, settings, kind == "live")]
        if kind == "live":
            chunks, calls = chunks[:-1], calls[:-1]
        arrays.setdefault("tokens", calls[-1][0].astype(np.int16))
        arrays[f"{kind} mel"] = (calls[-1][1].ravel()[::EVERY] * 2048).round().astype(np.int16)
        if kind != "live" or version == 3:  # version 2 restarts its phase at each chunk, and fades between them
            arrays[f"{kind} audio"] = (np.concatenate(chunks)[::EVERY] * 32768).round().astype(np.int16)
    return {f"{version}/{case}/{name}": array for name, array in arrays.items()}


def _load(folder, version):
    import torch
    from cosyvoice.cli.cosyvoice import AutoModel

    from npu_tts.models.cosyvoice.config import read_config

    reference, noise = AutoModel(model_dir=str(folder)), read_config(folder).hift.shape().source.noise()[None]
    reference.model.hift.m_source.l_sin_gen.sine_waves = noise
    torch.randn_like = lambda x: noise[:, : x.shape[1], : x.shape[2]]
    return reference


def _import_from(clone):
    import soundfile
    import torch
    import torchaudio

    sys.path[:0] = clone, f"{clone}/third_party/Matcha-TTS"
    for name in ("pylogger", "instantiators", "logging_utils", "rich_utils", "utils"):
        sys.modules[f"matcha.utils.{name}"] = sys.modules["modelscope"] = mock.Mock()  # for training and downloads
    read = functools.partial(soundfile.read, dtype="float32", always_2d=True)
    torchaudio.load = lambda path, backend: (torch.from_numpy(read(path)[0].T), read(path)[1])


def count(clone, *folders):
    """Prints the device kernels of a token, for the stream of counts.py: 100 tokens, which it sounds in three calls.

    A whole stream takes many minutes under the dry run. So this counts six tokens, and one of a call's ten steps.
    """
    import torch

    from npu_tts.dryrun import counting

    _import_from(clone)
    from cosyvoice.cli.cosyvoice import AutoModel

    for folder in folders:
        reference, steps = AutoModel(model_dir=folder), []
        model, voice = reference.model, reference.frontend.frontend_zero_shot("Hello there.", "", "", 24000, "ada")
        parts = voice["text"], voice["prompt_text"], voice["llm_prompt_speech_token"]
        sized = [each for part in parts for each in (part, torch.tensor([part.shape[1]]).to(part.device))]
        tokens = model.llm.inference(*sized, voice["llm_embedding"])
        for _ in range(7):
            with counting() as added:
                next(tokens)
            steps.append(added["device_kernels"])
        model.hift_cache_dict[0], clip = None, voice["flow_prompt_speech_token"]
        solver, ran = model.flow.decoder, []

        def once(*args, forward=solver.forward_estimator, ran=ran):
            if not ran:
                with counting() as step:
                    ran += [forward(*args), step]
            return ran[0]

        with mock.patch.object(solver, "forward_estimator", once), counting() as added:
            model.token2wav(clip, clip, voice["prompt_speech_feat"], voice["flow_embedding"], 0, 0, stream=True)
        call = added["device_kernels"] + 9 * ran[1]["device_kernels"]
        print("kernels:", folder, round(sum(steps[1:]) / 6 + 3 * call / 100), steps, call)


def record(clone, *sizes):
    from npu_tts.platform.host import hide_unusable_torch_npu

    hide_unusable_torch_npu()
    import torch

    _import_from(clone)
    torch.Tensor.multinomial = lambda chances, *args, **kwargs: chances.argmax(0, keepdim=True)

    from npu_tts.models import make_checkpoint

    arrays, sizes = dict(np.load(FILE)) if sizes else {}, sizes or ("tiny", "pausing", "deep", "real")
    for version in (2, 3):
        with tempfile.TemporaryDirectory() as name:
            for size in sizes:
                folder = Path(name, size)
                make_checkpoint(f"cosyvoice{version}", folder, "tiny" if size == "pausing" else size, frames=FRAMES)
                reference = _load(pausing(folder, Path(name, "copy")) if size == "pausing" else folder, version)
                for case in (case for case in CASES if CASES[case][0] == size):
                    arrays |= _record(reference, version, case, Path(name))
        if size == "real":
            words = reference.frontend.tokenizer.special_tokens["additional_special_tokens"][2:]
            arrays[f"{version}/added ids"] = np.array(reference.frontend.tokenizer.encode("".join(words)), np.int32)
    arrays["cleaned"] = np.array([reference.frontend.text_normalize(text)[0] for text in UNCLEAN])
    np.savez_compressed(FILE, **arrays)


if __name__ == "__main__":
    {"record": record, "count": count}[sys.argv[1]](*sys.argv[2:])
