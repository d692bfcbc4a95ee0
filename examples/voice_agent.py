"""Answers a question aloud. A language model's tokens go to the speech server one by one, as they are written.

Start a server with `vllm serve MODEL --omni`, and run `python examples/voice_agent.py "What is a phone?" -o a.wav`.
It needs the package `websockets`, which vLLM installs.
"""

import argparse
import io
import json
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import soundfile
from websockets.sync.client import ClientConnection, connect

import npu_tts

PHONE = {"stream_audio": True, "split_granularity": "clause", "response_format": "mulaw"}


def answer(model: Any, tokenizer: Any, question: str, most_tokens: int) -> Iterator[str]:
    """The answer's text, token by token. A character that spans two tokens waits for its second one."""
    chat = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, tokenize=False
    )
    tokens, written = [], ""
    for token in model.stream(tokenizer.encode(chat), max_new_tokens=most_tokens, temperature=0):
        tokens.append(token)
        text = tokenizer.decode(tokens, skip_special_tokens=True).rstrip("\ufffd")
        yield text[len(written) :]
        written = text


def listen(socket: ClientConnection) -> tuple[bytes, float]:
    """The utterance's audio, and the time at which it began. A phone agent would send each chunk to its caller."""
    audio, began = bytearray(), 0.0
    for message in socket:
        if isinstance(message, bytes):
            audio, began = audio + message, began or time.monotonic()
        elif (event := json.loads(message))["type"] == "error":
            sys.exit(f"The server says: {event['message']}")
        elif event["type"] == "session.done":
            break
    return bytes(audio), began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question")
    parser.add_argument("-o", "--output", required=True, help="a new .wav file")
    parser.add_argument("--url", default="ws://localhost:8000")
    parser.add_argument("--llm", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-tokens", type=int, default=60)
    args = parser.parse_args()
    if Path(args.output).exists():
        parser.error(f"{args.output} exists. Name a new file.")

    model = npu_tts.load_language_model(args.llm, device="cpu", batch_size=1, max_length=512)
    from transformers import AutoTokenizer  # after npu-tts, which hides a torch-npu that cannot load

    tokenizer = AutoTokenizer.from_pretrained(args.llm)
    with ThreadPoolExecutor(1) as pool, connect(f"{args.url}/v1/audio/speech/stream") as socket:
        socket.send(json.dumps({"type": "session.config"} | PHONE))
        heard, started = pool.submit(listen, socket), time.monotonic()
        for text in answer(model, tokenizer, args.question, args.max_tokens):
            sys.stdout.write(text)
            sys.stdout.flush()
            socket.send(json.dumps({"type": "input.text", "text": text}))
        socket.send(json.dumps({"type": "input.done"}))
        written = time.monotonic()
        audio, began = heard.result()

    samples, rate = soundfile.read(io.BytesIO(audio), format="RAW", subtype="ULAW", samplerate=8000, channels=1)
    soundfile.write(args.output, samples, rate, "ULAW")
    sys.stdout.write("\n")
    sys.stderr.write(f"First audio after {began - started:.2f} s, last token after {written - started:.2f} s\n")


if __name__ == "__main__":
    main()
