"""A text that is too long for one pass becomes several prompts, which the engine speaks one after another."""

from dataclasses import dataclass, replace

from npu_tts.engine import by_sentence
from npu_tts.engine.sentences import Cutter
from npu_tts.errors import InputError
from npu_tts.models import Frontend, Prompt, Request

MAX_PARTS = 512
_MARGIN = 2  # a part has room for this many times slow speech: a full slot would lose all the parts before it
_SLACK = 4  # positions, since a text may take a token more in a prompt than alone
_FEWEST_TOKENS = 12  # in a part. With less room than this, it is not the text that is too long
_MOST_OPENING_TOKENS = 128  # a few sentences: enough to set a voice, and every later part has to read them


@dataclass(frozen=True)
class PromptSequence:
    """The prompts of one request, one for each part of its text."""

    prompts: tuple[Prompt, ...]
    continues_first: bool = False  # the later prompts still lack the first one's speech, which sets their voice
    # The most frames over all parts. Unlike a request's `max_frames`, it keeps the check for speech that never ends.
    cap: int | None = None


def cut(frontend: Frontend, request: Request, tokens: int) -> list[str]:
    """The request's text in parts, so that no pass reads more than `tokens` of it."""
    cutter, texts = Cutter(request.text, frontend.count_tokens), []
    if not frontend.fixes_voice(request):
        texts.append(cutter.take(min(tokens // 3, _MOST_OPENING_TOKENS)))
        tokens -= frontend.count_tokens(texts[0].strip())
    while cutter:
        if len(texts) == MAX_PARTS:
            raise InputError(f"The text would take over {MAX_PARTS} passes. Raise the maximum length, or send less.")
        texts.append(cutter.take(tokens))
    return texts


def plan(frontend: Frontend, request: Request, capacity: int) -> PromptSequence:
    """One pass if a slot of `capacity` positions holds the prompt and its speech at a slow pace, or else several.

    Where neither a preset nor a clip fixes the voice, each pass would make up its own. There every later part is
    spoken as the continuation of the first: the model reads both texts, and the first one's speech.
    """
    if passes := by_sentence.prompts(frontend, request, capacity):
        return PromptSequence(passes, continues_first=len(passes) > 1 and not frontend.fixes_voice(request))
    whole = frontend.prepare(request)
    frames = frontend.frames_per_token * frontend.count_tokens(request.text)
    if whole.overhead + max(2, min(frames, request.max_frames or frames)) <= capacity:
        return PromptSequence(whole.split())

    def prompt(text: str, number: int = 0) -> Prompt:
        return frontend.prepare(replace(request, text=text.strip(), seed=whole.seed + number))

    tokens = (capacity - prompt(".").overhead - _SLACK) // (1 + _MARGIN * frontend.frames_per_token)
    if tokens < _FEWEST_TOKENS:
        whole.check_fits(capacity)
        return PromptSequence(whole.split())
    texts = cut(frontend, request, tokens)
    prompts = [prompt(text, number) for number, text in enumerate(texts)]
    if frontend.fixes_voice(request):
        return PromptSequence(tuple(prompts))
    later = (
        replace(prompt(texts[0] + texts[number], number), runaway_frames=prompts[number].runaway_frames)
        for number in range(1, len(texts))
    )
    return PromptSequence((prompts[0], *later), continues_first=True)
