"""A pass for each sentence, for a model that was trained on single sentences."""

from dataclasses import replace

from npu_tts.engine.sentences import Cutter, sentences
from npu_tts.models import Frontend, Prompt, Request

_MARGIN = 2  # a pass has room for this many times slow speech
_FEWEST_TOKENS = 24  # a shorter sentence is never cut: its pieces would not sound like speech


def prompts(frontend: Frontend, request: Request, capacity: int) -> tuple[Prompt, ...]:
    """There are none unless the frontend's `by_sentence` asks for them. A sentence too long for a slot is cut."""
    if not getattr(frontend, "by_sentence", lambda request: False)(request):
        return ()
    seed = request.draw_seed()

    def prompt(text: str, number: int = 0) -> Prompt:
        return frontend.prepare(replace(request, text=text.strip(), seed=seed + number))

    (least := prompt(".")).check_fits(capacity)
    tokens = max(_FEWEST_TOKENS, (capacity - least.overhead) // (1 + _MARGIN * frontend.frames_per_token))
    texts = []
    for sentence in sentences(request.text):
        cutter = Cutter(sentence, frontend.count_tokens)
        while cutter:
            texts.append(cutter.take(tokens))
    return tuple(prompt(text, number) for number, text in enumerate(filter(str.strip, texts)))
