"""The Python API for a language model alone: `npu_tts.load_language_model(model)` and what it returns."""

import os
import secrets
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from npu_tts.engine.device import with_defaults
from npu_tts.engine.engine import Engine
from npu_tts.engine.loading import open_engine
from npu_tts.engine.spec import EngineSpec
from npu_tts.errors import InputError
from npu_tts.layers.sampler import Sampling
from npu_tts.models.checkpoint import locate
from npu_tts.models.language import Head, LanguageConfig, read_config
from npu_tts.models.language.decoder import LanguageDecoder, TokenPrompt
from npu_tts.options import Options
from npu_tts.platform.model_files import ADAPTER_FILES

Tokens = Sequence[int] | Tensor | np.ndarray


@dataclass(frozen=True)
class Completion:
    tokens: list[int]  # with the stop token, as transformers gives them
    finish: str  # "stop" if the model ended it, "length" if `max_new_tokens` did
    seed: int  # gives these tokens again


def _tensor(values: Any, name: str) -> Tensor:
    try:
        return torch.as_tensor(values).detach().cpu()
    except (RuntimeError, TypeError, ValueError):
        raise InputError(f"{name} must be numbers, not a {type(values).__name__} like this. Tokenize a text.") from None


def _ids(values: Any, name: str, vocabulary: int) -> Tensor:
    ids = _tensor(values, name)
    if ids.dim() != 1 or (len(ids) and (ids.is_floating_point() or ids.dtype == torch.bool)):
        raise InputError(f"{name} must be a list of token ids, not {ids.dtype} shaped {tuple(ids.shape)}.")
    if len(outside := ids[(ids.long() < 0) | (ids.long() >= vocabulary)]):
        raise InputError(f"{name} holds the id {int(outside[0])}, and ids run from 0 to {vocabulary - 1}.")
    return ids.long()


def _whole(name: str, value: object, least: int | None = None) -> int:
    if not isinstance(value, Integral) or (least is not None and int(value) < least):
        raise InputError(f"{name} must be a whole number{'' if least is None else f' from {least} up'}, not {value!r}.")
    return int(value)


class LanguageModel:
    """A loaded language model. Threads may share one: their prompts then share its steps.

    A prompt is token ids (positions,) or embeddings (positions, width), with or without a batch dimension of one.
    Each method takes `max_new_tokens`, `min_new_tokens`, `seed`, `temperature`, `top_k`, `top_p` and
    `repetition_penalty`. The last four default to the checkpoint's, and a temperature of 0 is greedy.
    """

    def __init__(self, engine: Engine, config: LanguageConfig, tokens: Sequence[int], own_head: bool) -> None:
        """`tokens` has the id of each of the decoder's choices. With an `own_head`, no prompt's id is a choice."""
        self.loop, self._config, self._tokens = engine, config, tokens
        self._choices = {} if own_head else {token: choice for choice, token in enumerate(tokens)}

    def generate(self, prompt: Tokens, **settings: Any) -> Completion:
        """Raises InputError or SynthesisError."""
        return self.generate_many([prompt], **settings)[0]

    def generate_many(self, prompts: Iterable[Tokens], **settings: Any) -> list[Completion]:
        """Each prompt's completion, in order. They may differ in length, and there may be more of them than slots."""
        checked = [self._prompt(prompt, **settings) for prompt in prompts]
        jobs = [self.loop.submit(prompt) for prompt in checked]
        try:
            made = [[*self._ids_in(self.loop.stream(job))] for job in jobs]
        finally:
            self.loop.cancel(*jobs)
        return [
            Completion(tokens, "stop" if job.finish == "stop" else "length", job.prompt.seed)
            for tokens, job in zip(made, jobs, strict=True)
        ]

    def stream(self, prompt: Tokens, **settings: Any) -> Iterator[int]:
        """The same tokens as `generate`, as they are made. Closing the iterator frees its slot."""
        return self._stream(self._prompt(prompt, **settings))

    def embed(self, tokens: Tokens) -> Tensor:
        """(positions, width) on the host, to join with embeddings of your own."""
        return cast(LanguageDecoder, self.loop._decoder).backbone.embed(_ids(tokens, "tokens", self._config.vocabulary))

    def _stream(self, prompt: TokenPrompt) -> Iterator[int]:
        with closing(self.loop.stream(self.loop.submit(prompt, first_chunk=1))) as chunks:
            yield from self._ids_in(chunks)

    def _ids_in(self, chunks: Iterable[np.ndarray]) -> Iterator[int]:
        return (self._tokens[choice] for chunk in chunks for choice in chunk.tolist())

    def _prompt(
        self,
        prompt: Tokens,
        /,
        max_new_tokens: int | None = None,
        min_new_tokens: int = 0,
        seed: int | None = None,
        **sampling: Any,
    ) -> TokenPrompt:
        if unknown := sampling.keys() - vars(Sampling()).keys():
            raise InputError(f"There is no setting {', '.join(sorted(unknown))}. docs/language-models.md lists them.")
        (embeddings, seen), capacity = self._read(prompt), self.loop.buckets.capacity
        room = max(1, capacity - len(embeddings))
        most = room if max_new_tokens is None else _whole("max_new_tokens", max_new_tokens, 1)
        checked = TokenPrompt(
            length=len(embeddings),
            seed=secrets.randbits(63) if seed is None else _whole("seed", seed),
            max_frames=most,
            runaway_frames=most,
            embeddings=embeddings,
            seen=seen,
            sampling=replace(self._config.sampling, **sampling),
            min_tokens=_whole("min_new_tokens", min_new_tokens, 0),
        )
        checked.check_fits(capacity)
        return checked

    def _read(self, prompt: Tokens) -> tuple[Tensor, list[int]]:
        """A prompt's embeddings, and the choices that it holds."""
        given, config = _tensor(prompt, "A prompt"), self._config
        if not given.numel():
            raise InputError("The prompt is empty.")
        if given.dim() == 2 + given.is_floating_point() and len(given) == 1:
            given = given[0]
        if not given.is_floating_point():
            ids = _ids(given, "A prompt", config.vocabulary).tolist()
            return self.embed(ids), [self._choices[token] for token in ids if token in self._choices]
        if given.shape[1:] != (config.shape.width,):
            raise InputError(f"Embeddings must be shaped (positions, {config.shape.width}), not {tuple(given.shape)}.")
        if not given.isfinite().all():
            raise InputError("The embeddings hold NaN or infinity.")
        return given.clone(), []


def _own_head(head: torch.nn.Linear | None, feedback: torch.nn.Embedding | None, width: int) -> Head | None:
    if head is None and feedback is None:
        return None
    if not isinstance(head, torch.nn.Linear) or not isinstance(feedback, torch.nn.Embedding):
        raise InputError("head and feedback go together: a torch.nn.Linear and a torch.nn.Embedding.")
    if head.weight.shape != feedback.weight.shape or head.in_features != width:
        shapes = f"{tuple(head.weight.shape)} and {tuple(feedback.weight.shape)}"
        raise InputError(f"The weights of head and feedback must both be shaped (tokens, {width}), not {shapes}.")
    bias = None if head.bias is None else head.bias.detach().cpu()
    return Head(head.weight.detach().cpu(), feedback.weight.detach().cpu(), bias)


def load_language_model(
    model: str | os.PathLike[str],
    *,
    chunk_tokens: int | None = None,
    allowed_tokens: Tokens | None = None,
    stop_tokens: Tokens | None = None,
    head: torch.nn.Linear | None = None,
    feedback: torch.nn.Embedding | None = None,
    **options: Any,
) -> LanguageModel:
    """Load a language model from a hub id or a transformers folder, and capture all its graphs.

    docs/language-models.md lists the architectures.

    With `allowed_tokens` it chooses only among those and the `stop_tokens`, and reads only their rows of its head.
    `head` and `feedback` replace its output layer and the embedding of what it chose, for a model with speech tokens
    of its own. `stop_tokens` default to the checkpoint's, or with a `head` to none. `options` are as for `load`.
    """
    started = time.perf_counter()
    chosen = with_defaults(Options.of(**{"chunk_frames": chunk_tokens} | options))
    folder = locate(model, only=["*.json", "model*.safetensors", *ADAPTER_FILES])
    if not any(folder.glob("model*.safetensors")):  # many repositories hold both formats
        folder = locate(model, only=["*.json", "pytorch_model*.bin"])
    config = read_config(folder)
    own = _own_head(head, feedback, config.shape.width)
    if own and allowed_tokens is not None:
        raise InputError("allowed_tokens cuts down the checkpoint's own head. Give either it or a head.")
    size, usual = (len(own.weight), ()) if own else (config.vocabulary, config.stop_tokens)
    stops = _ids(usual if stop_tokens is None else stop_tokens, "stop_tokens", size)
    some = None if allowed_tokens is None else torch.cat([_ids(allowed_tokens, "allowed_tokens", size), stops]).unique()
    tokens = range(size) if some is None else some.tolist()
    choices = sorted({tokens.index(stop) for stop in stops.tolist()})
    if len(choices) == len(tokens):
        raise InputError("Every token that the model may choose is a stop token.")
    chosen = replace(chosen, extra={**chosen.extra, "stops": choices, "tokens": some, "head": own})
    engine = open_engine(EngineSpec("npu_tts.models.language.decoder:FAMILY", folder, chosen), started)
    return LanguageModel(engine, config, tokens, own is not None)
