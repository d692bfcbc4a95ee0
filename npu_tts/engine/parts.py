"""Plans the passes of a request. The engine speaks their prompts one after another."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate

import numpy as np

from npu_tts.engine.conversion import Output
from npu_tts.engine.rewriting import Sentence, rewrite
from npu_tts.engine.sentences import Cutter
from npu_tts.errors import InputError
from npu_tts.models import Frontend, Prompt, Request

MAX_PARTS = 512  # besides one for each sentence, if the model wants single sentences
_MARGIN = 2  # a part has room for this many times slow speech: a full slot would lose all the parts before it
_SLACK = 4  # positions, since a text may take a token more in a prompt than alone
_FEWEST_TOKENS = 12  # in a part. With less room than this, it is not the text that is too long
_SHORT_SENTENCE = 24  # tokens. A shorter sentence that is spoken alone is never cut: its pieces would not be speech
_MOST_OPENING_TOKENS = 128  # a few sentences: enough to set a voice, and every later part has to read them
_ENOUGH_OPENING_TOKENS = 24  # a single word sets a voice poorly, so an opening grows until it is this long


@dataclass(frozen=True, eq=False)
class Opening:
    """The start of an utterance whose text is still arriving. Its speech sets the voice of all the rest."""

    text: str = ""
    latents: np.ndarray | None = None
    complete: bool = False  # no more speech is added to it
    chinese: bool = False  # the utterance so far is, so its numbers are read in Chinese


@dataclass(frozen=True)
class PromptSequence:
    """The prompts of one request, one for each part of its text."""

    prompts: tuple[Prompt, ...]
    continues_first: bool = False  # the later prompts still lack the first one's speech, which sets their voice
    # The most frames over all parts. Unlike a request's `max_frames`, it keeps the check for speech that never ends.
    cap: int | None = None
    output: Output = field(default_factory=Output)
    # For each prompt, the written text that ends with it. That is empty if the prompt stops inside a sentence.
    texts: tuple[str, ...] = field(default=(), compare=False)
    adds_to_opening: str = ""  # the first prompt's text, if its speech is wanted for an `Opening`


def _alone(frontend: Frontend, request: Request) -> bool:
    """Whether the model wants single sentences. It then takes nothing but the voice from earlier speech."""
    return bool(hasattr(frontend, "by_sentence") and frontend.by_sentence(request))


def _continues(frontend: Frontend, request: Request) -> bool:
    """Whether a later pass has to read the first one's text and speech."""
    return not frontend.fixes_voice(request) and not _alone(frontend, request)


def _opening_room(tokens: float) -> int:
    return int(min(tokens / 3, _MOST_OPENING_TOKENS))


def cut(frontend: Frontend, request: Request, tokens: float, units: Sequence[str] = (), opening: str = "") -> list[str]:
    """The request's text in parts, so that no pass reads more than `tokens` of it. No part spans two `units`."""
    units, texts = units or [request.text], list[str]()
    if math.isinf(tokens):
        return list(units)
    continues, most = _continues(frontend, request), MAX_PARTS + (len(units) - 1) * _alone(frontend, request)
    for cutter in (Cutter(unit, frontend.count_tokens) for unit in units):
        if continues and not opening:
            texts.append(opening := cutter.take(_opening_room(tokens)))
        room = int(tokens) - continues * frontend.count_tokens(opening.strip())
        while cutter:
            if len(texts) == most:
                raise InputError(
                    f"The text would take over {MAX_PARTS} passes. Raise the maximum length, or send less."
                )
            texts.append(cutter.take(room))
    return texts


def _pass_tokens(frontend: Frontend) -> float:
    return getattr(frontend, "pass_tokens", None) or math.inf


def _room(frontend: Frontend, request: Request, capacity: int) -> float:
    """How many tokens of text a pass may read. It is infinite if cutting the text cannot help."""
    most = _pass_tokens(frontend)
    if not frontend.frames_per_token:
        return most
    least, per_token = frontend.prepare(replace(request, text=".")), 1 + _MARGIN * frontend.frames_per_token
    if _alone(frontend, request):
        return min(most, max(_SHORT_SENTENCE, (capacity - least.overhead) // per_token))
    tokens = (capacity - least.overhead - _SLACK) // per_token
    return min(most, tokens if tokens >= _FEWEST_TOKENS else math.inf)


def _written(script: list[Sentence], texts: list[str]) -> list[str]:
    """For each part, the sentences that it brings to an end, as they were written."""
    ends = {end: count for count, end in enumerate(accumulate(len(each.spoken) for each in script), 1)}
    written, done = [], 0
    for end in accumulate(map(len, texts)):
        first, done = done, ends.get(end, done)
        written.append("".join(each.written for each in script[first:done]))
    return written


def _sequence(prompts: list[Prompt], written: list[str], output: Output) -> PromptSequence:
    passes = [prompt.split() for prompt in prompts]
    texts = (text * (each is split[-1]) for split, text in zip(passes, written, strict=True) for each in split)
    return PromptSequence(tuple(each for split in passes for each in split), output=output, texts=tuple(texts))


def plan(frontend: Frontend, request: Request, capacity: int, opening: Opening | None = None) -> PromptSequence:
    """One pass if a slot of `capacity` positions holds the prompt and its speech at a slow pace, or else several.

    Where neither a preset nor a clip fixes the voice, each pass would make up its own. There every later part is
    spoken as the continuation of the first: the model reads both texts, and the first one's speech. With an
    `opening`, the request is one piece of a longer utterance, and its parts continue that opening.
    """
    seed, output, start = request.draw_seed(), Output.of(frontend, request), opening or Opening()
    request, script = rewrite(frontend, replace(request, seed=seed), start.chinese)
    by_sentence, continues = request.by_sentence or _alone(frontend, request), _continues(frontend, request)
    if not by_sentence and not opening:
        whole = frontend.prepare(request)
        frames = frontend.frames_per_token * (length := frontend.count_tokens(request.text))
        fits = whole.overhead + max(2, min(frames, request.max_frames or frames)) <= capacity
        if fits and length <= _pass_tokens(frontend):
            return _sequence([whole], ["".join(each.written for each in script)], output)

    tokens = _room(frontend, request, capacity)
    texts = cut(frontend, request, tokens, [each.spoken for each in script if by_sentence], start.text)
    prompts = []
    for number, text in enumerate(texts):
        prompt = frontend.prepare(replace(request, text=text.strip(), seed=seed + number))
        if continues and (before := start.text or texts[0] * bool(number)):
            both = frontend.prepare(replace(request, text=(before + text).strip(), seed=seed + number))
            prompt = replace(both, runaway_frames=prompt.runaway_frames)
        prompts.append(prompt if start.latents is None else prompt.after(start.latents))
        prompts[-1].check_fits(capacity)
    sequence = _sequence(prompts, _written(script, texts), output)
    if frontend.fixes_voice(request):
        return sequence
    grows = continues and not start.complete and frontend.count_tokens(start.text) < _ENOUGH_OPENING_TOKENS
    grows = grows and frontend.count_tokens((start.text + texts[0]).strip()) <= _opening_room(tokens)
    return replace(
        sequence,
        continues_first=len(texts) > 1 and not start.text,
        adds_to_opening=texts[0] if opening and (grows or not start.text) else "",
    )
