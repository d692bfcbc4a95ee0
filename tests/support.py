"""What the tests share."""

import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import soundfile

from npu_tts.platform.host import cache_folder
from npu_tts.platform.releases import MAIN
from tests.startup import fork_server

_CACHE = cache_folder()  # read before any test changes HOME
ROOT = Path(__file__).parents[1]
NPU_TTS = (sys.executable, "-m", "npu_tts")
SERVING_ENV = Path(os.environ.get("SERVING_ENV", ROOT / ".venv-serving")).absolute()
RELEASES_ENV = Path(os.environ.get("RELEASES_ENV", SERVING_ENV.resolve().with_name(".venv-releases"))).absolute()
CLOCK = 90  # the frames after which a tiny checkpoint stops: more than the codec's window of 72
VOX_CLOCK = 24  # the same for VoxCPM: more than its VAE looks back


def shared_data(name):
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"the published files in ../shared/data/{name} are not here")
    return path


def serving_python():
    if not (SERVING_ENV / "bin" / "python").exists():
        pytest.fail("There is no serving environment. Run `make serving-env`.")
    return SERVING_ENV / "bin" / "python"


def release_home(minor):
    """The folder that holds this release of vLLM-Omni. On PYTHONPATH, it replaces the serving environment's."""
    if minor == MAIN:
        return next(serving_python().parents[1].glob("lib/python3.11/site-packages"))
    if not (RELEASES_ENV / f"0.{minor}" / ".installed").exists():
        pytest.fail(f"vLLM-Omni 0.{minor} is not installed. Run `make release-envs`.")
    return RELEASES_ENV / f"0.{minor}"


def python_path(*folders):
    """A PYTHONPATH that starts with `folders`. It keeps tests/startup, which makes every Python start faster."""
    return os.pathsep.join([*map(str, folders), os.environ["PYTHONPATH"]])


def warm_caches(minor=MAIN):
    """Variables for a server that has a HOME of its own, so that it finds the caches of earlier servers.

    Without them it compiles the dry run's runtime again, and vLLM starts one more Python to inspect the model class.
    """
    return {"NPU_TTS_CACHE": str(_CACHE), "VLLM_CACHE_ROOT": str(_CACHE / "tests" / f"vllm-0.{minor}")}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run(*args, check=True, fork=True, env=None, **options):
    """With `fork`, the command's Pythons need not import torch: see tests/startup/fork_server.py."""
    env = {name: value for name, value in (os.environ if env is None else env).items() if name != fork_server.FOLDER}
    env |= {fork_server.FOLDER: os.environ["NPU_TTS_TEST_SOCKETS"]} if fork else {}
    done = subprocess.run([*map(str, args)], capture_output=True, text=True, timeout=1500, env=env, **options)
    assert not check or done.returncode == 0, f"{done.stderr[-4000:]}\n{done.stdout[-6000:]}"
    return done


def measured_run(*command):
    """The command's stdout and stderr, its CPU seconds, and its peak memory in bytes.

    A child's peak starts at that of its parent. So a small process starts the command.
    """
    starter = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:])
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(f"\\n{used.ru_utime + used.ru_stime} {used.ru_maxrss}", end="")
"""
    done = run(sys.executable, "-c", starter, *command, fork=False)
    text, _, used = done.stdout.rpartition("\n")
    seconds, kibibytes = used.split()
    return text, done.stderr, float(seconds), int(kibibytes) << 10


def dry_run(folder, *command, chip="910B3", python=sys.executable, **options):
    """The finished process and its report."""
    os.mkfifo(pipe := folder / "report.pipe")  # the dry run would rewrite a regular file four times a second
    with ThreadPoolExecutor(1) as reader, pipe.open("r+b", buffering=0) as held, pipe.open("rb") as report:
        text = reader.submit(report.read)
        try:
            done = run(python, "-m", "npu_tts", "dry-run", "--chip", chip, "--report", pipe, "--", *command, **options)
        finally:
            held.close()  # the reader now gets to the end, also if nothing was written
            pipe.unlink()
        return done, json.loads(text.result())


def in_one_python(commands, model, afterwards=""):
    """A command line that runs these commands of npu-tts, each of which must succeed. MODEL stands for `model`."""
    program = f"""
import sys
from npu_tts.cli import cli
for words in {commands!r}:
    try:
        cli(words.replace("MODEL", sys.argv[1]).split())
    except SystemExit as end:
        assert not end.code, words
{afterwards}
"""
    return sys.executable, "-c", program, model


@contextmanager
def qwen_with(codebooks):
    """Each codebook is a step of Qwen3-TTS's code predictor, so a frame with 4 costs a third of one with 16."""
    from npu_tts.models.qwen3_tts import synthetic

    def files(*args, of_release=synthetic.config_files):
        made = of_release(*args)
        talker, codec = made["config.json"]["talker_config"], made["speech_tokenizer/config.json"]
        talker["num_code_groups"] = talker["code_predictor_config"]["num_code_groups"] = codebooks
        codec["encoder_valid_num_quantizers"] = codec["decoder_config"]["num_quantizers"] = codebooks
        return made

    with mock.patch.object(synthetic, "config_files", files):
        yield


def write_clip(path, seconds=2.0, rate=24000, channels=1, seed=0):
    """A warbling tone in noise, so that its frames get different codes."""
    random = np.random.default_rng(seed)
    time = np.arange(int(seconds * rate)) / rate
    tone = np.sin(2 * np.pi * (200 + 90 * seed) * time + 40 * np.sin(5 * time))
    soundfile.write(path, 0.2 * tone[:, None] + 0.05 * random.standard_normal((len(time), channels)), rate)
    return path


def read_wav(path):
    return soundfile.read(path, dtype="float32")[0]


def assert_same_audio(got, want, tolerance=1e-4):
    assert len(got) == len(want)
    assert 0.02 < want.std() < 0.5, "the comparison would be of silence, or of the clamp"
    assert np.abs(got - want).max() <= tolerance


def differ(a, b):
    length = min(len(a), len(b))
    return np.abs(a[:length] - b[:length]).max() > 0.02


def clear_of_ties(model, request):
    """`request`, with the first seed from its own on that rounding cannot change, and its speech.

    VoxCPM rounds its state to a few levels. Two correct fp32 runs differ by up to 4e-5 of a level before that, so about
    one speech in 150 is rounded differently and then diverges. `model` must be eager, so that those values can be seen.
    """
    from npu_tts.models.voxcpm import model as voxcpm

    quantise, margins = voxcpm.quantise, []

    def watched(x, steps):
        if x.shape[1] == 1:  # a prompt's values do not follow the seed
            margins.append(((x.tanh() * steps) % 1 - 0.5).abs().min().item())
        return quantise(x, steps)

    with mock.patch.object(voxcpm, "quantise", watched):
        for seed in range(request.seed, request.seed + 20):
            margins.clear()
            speech = model.speak(seeded := replace(request, seed=seed))
            if min(margins, default=1) > 1e-4:
                return seeded, speech
    raise AssertionError("every seed has a tie")


def load_with_one_bucket(folder, **options):
    """A model that takes only full batches and full chunks. The warm-up of the smaller ones is most of a load."""
    import npu_tts
    from npu_tts.graph import Buckets

    def plan(*args, usual=Buckets.plan):
        return replace(buckets := usual(*args), batches=buckets.batches[-1:], chunks=buckets.chunks[-1:])

    with mock.patch.object(Buckets, "plan", plan):
        return npu_tts.load(folder, **options)


def trained_weights():
    """The folder of a small trained Llama, which `make test` downloads."""
    return cached("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors").parent


def cached(repository, file):
    from huggingface_hub import try_to_load_from_cache

    if not isinstance(found := try_to_load_from_cache(repository, file), str):
        pytest.skip(f"{file} of {repository} is not in Hugging Face's cache. Run `make trained-weights`.")
    return Path(found)


def piper_voice(name="en_US-ljspeech-medium"):
    """A trained voice's .onnx file."""
    return cached("rhasspy/piper-voices", f"en/{name.replace('-', '/')}/{name}.onnx")


def whisper():
    return cached("openai/whisper-base", "model.safetensors").parent
