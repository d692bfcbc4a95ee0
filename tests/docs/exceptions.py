"""The commands that are not simply run as they stand. Any other must run, and exit with 0."""

import re

# These are only parsed.
NOT_RUN = {
    r"make\b": "It installs into the clone. CI runs `make test`, and tests/serving runs `make serve`",
    r"pip install\b": "It needs an index. tests/test_package.py installs with none",
    r"pytest\b": "It is a part of this suite",
    r"(docker|kubectl)\b": "It needs a container engine or a cluster. scripts/check-deploy.sh checks the files",
    r"sgl-omni\b": "It needs a card, and a model that has no random checkpoint",
    r"python -m benchmarks -o gpu\.json": "It needs a GPU",
}
# These are parsed by `make test`, and run by `make test-slow`. So is a block whose fence says `slow`.
SERVERS = r"(\w+=\S* )*(vllm|npu-tts) serve\b"
CLIENTS = r".*\blocalhost:8000\b"
SLOW = {
    SERVERS: "It starts the real server",
    CLIENTS: "It needs that server",
    r".*npu-tts (verify|bench)\b": "It speaks dozens of times",
    r"npu-tts estimate\b": "It builds a model of real size, and searches for its most streams",
    r".*--fault\b": "It needs the self-check, which loads the model again for each fault",
    r".*kernels/precision\.py": "It runs trained weights under the dry run",
    r"python -m benchmarks\b": "It starts every peer, or speaks dozens of sentences",
}
# Added to a command that would take many minutes.
SHORTENED = {
    r"npu-tts verify\b": "--max-length 512 --frames 2 --speeches 1 --max-frames 8",
    r"npu-tts estimate\b": "--batch-size 2 --max-length 256 --no-autotune",
    r"npu-tts bench\b.*--max-streams": "--max-streams 2 --requests 2 --max-frames 4",
    r"npu-tts bench\b": "--requests 2 --max-frames 4",
    r"python -m benchmarks\.speech --vocoders": "--vocoders tiny",
    r"python -m benchmarks\.speech": "--sentences 1",
    r"python -m benchmarks\.phone": "--sentences 1 --speed 2",
    r"python -m benchmarks\b": "--part cpu --model voxcpm-0.5b --rounds 1",
}
# Trained models, and the smaller ones in Hugging Face's cache that replace them. The Makefile downloads those.
TRAINED = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "openai/whisper-small": "openai/whisper-tiny",
    "openai/whisper-base": "openai/whisper-base",
    "rhasspy/piper-voices": "rhasspy/piper-voices",
}


def first_match(patterns, command):
    return next((pattern for pattern in patterns if re.match(pattern, command.strip(), re.DOTALL)), None)
