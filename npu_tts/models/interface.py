"""What the engine and the server ask of a model.

A model has two halves. Its `Frontend` runs on the host and turns a `Request` into a `Prompt`, or refuses it. Its
`Decoder` owns the device and turns prompts into audio. A server keeps them in different processes.
"""

import re
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from numbers import Integral
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from npu_tts.errors import InputError
from npu_tts.models.clips import ClipEncoder, EncodedClip
from npu_tts.models.decoder import Decoder
from npu_tts.models.languages import language_name
from npu_tts.models.output import check_format, check_speed

MAX_TEXT_CHARACTERS = 20_000
SLOW_SECONDS_PER_TOKEN = 0.48  # about 95 English words a minute, where 150 is usual
_SHARED = ("speed", "sample_rate", "format", "normalize", "dictionary", "by_sentence")
_BLANK = re.compile(r"[\s\ufeff\u200b-\u200f\u2060]*")


@dataclass(frozen=True)
class Request:
    """One utterance. `options` holds a model's own settings, such as `temperature`; its page in docs/ lists them."""

    text: str
    voice: str | None = None
    language: str | None = None
    instruct: str | None = None
    ref_audio: str | Path | tuple[np.ndarray, int] | EncodedClip | None = None
    ref_text: str | None = None
    seed: int | None = None
    greedy: bool = False
    max_frames: int | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    # The engine applies these for every model.
    speed: float | None = None
    sample_rate: int | None = None
    format: str | None = None
    normalize: bool | None = None  # by default, as the model's reference implementation does
    dictionary: Any = None  # a mapping of words to their replacements, or the path of a file
    by_sentence: bool | None = None

    def __post_init__(self) -> None:
        if self.text is not None and not isinstance(self.text, str):
            raise InputError(f"text must be a string, not {type(self.text).__name__}. Only `stream` takes pieces.")
        if self.text is None or _BLANK.fullmatch(self.text):
            raise InputError("The text is empty. Give a string with something to say.")
        for name in ("text", "voice", "language", "instruct", "ref_text"):
            _check_text(name, getattr(self, name))
            if not (getattr(self, name) or "").strip():
                object.__setattr__(self, name, None)  # blank is the same as left out
        if self.seed is not None and not isinstance(self.seed, Integral):
            raise InputError(f"seed must be a whole number, not {self.seed!r}.")
        if self.max_frames is not None and (not isinstance(self.max_frames, Integral) or self.max_frames < 1):
            raise InputError(f"max_frames must be a whole number from 1 up, not {self.max_frames!r}.")
        if isinstance(self.greedy, str):  # "false" would count as true
            raise InputError(f"greedy must be true or false, not {self.greedy!r:.100}.")
        if self.language:
            object.__setattr__(self, "language", language_name(self.language))
        self._sort_options()
        if self.speed is not None:
            check_speed(self.speed)
        check_format(self.format, self.sample_rate)
        for name in ("normalize", "by_sentence"):
            if not isinstance(value := getattr(self, name), bool | None):
                raise InputError(f"{name} must be true or false, not {value!r:.100}.")

    def _sort_options(self) -> None:
        """A shared setting may be given as an option. A speed that is a word, such as "high", is a model's own."""
        options = dict(self.options)
        for name in options.keys() & _SHARED:
            if name != "speed" or not isinstance(options[name], str):
                object.__setattr__(self, name, options.pop(name))
        if isinstance(self.speed, str):
            options["speed"] = self.speed
            object.__setattr__(self, "speed", None)
        object.__setattr__(self, "options", options)

    @classmethod
    def of(cls, /, text: str, **settings: Any) -> "Request":
        """A request from flat keywords. Those that are not fields become `options`."""
        own = {f.name: settings.pop(f.name) for f in fields(cls) if f.name in settings}
        own["options"] = {**own.get("options", {}), **settings}
        return cls(text, **own)

    def check_options(self, model: str, known: tuple[str, ...]) -> None:
        if unknown := self.options.keys() - set(known):
            if "speed" in unknown:
                check_speed(self.options["speed"])
            raise InputError(f"{model} has no option {', '.join(sorted(unknown))}. It has: {', '.join(known)}.")

    def check_no_language(self, model: str) -> None:
        """Chinese and English are taken, because they also say how numbers are normalised."""
        if self.language and self.language.lower() not in ("auto", "chinese", "english"):
            raise InputError(f"{model} finds the language by itself. Leave the language out.")

    def check_transcript(self) -> None:
        if self.ref_text and self.ref_audio is None:
            raise InputError("A transcript needs its reference audio.")

    def draw_seed(self) -> int:
        return secrets.randbits(63) if self.seed is None else int(self.seed)


def _check_text(name: str, value: object) -> None:
    if value is None:
        return
    if not isinstance(value, str):
        raise InputError(f"{name} must be a string, not {type(value).__name__}.")
    if len(value) > MAX_TEXT_CHARACTERS:
        raise InputError(f"{name} has {len(value):,} characters; the limit is {MAX_TEXT_CHARACTERS:,}. Split it.")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{name} is not valid Unicode at character {error.start + 1}. Give it as UTF-8.") from None


@dataclass(frozen=True)
class Prompt:
    """A checked request, ready for the device. Subclasses add arrays and JSON values, so it can cross processes."""

    length: int  # KV positions that it fills
    seed: int
    max_frames: int | None  # the caller's cap: reaching it is no failure
    runaway_frames: int  # without such a cap, speech that goes on past this has failed
    lead: int = field(default=0, kw_only=True)  # frames that are made before the first one sounds
    # The most frames that one pass can make, if the model has a limit besides the slot.
    most_frames: int | None = field(default=None, kw_only=True)
    # For a run with no weights: the speech ends after this many frames, whatever the model gives.
    fixed_frames: int | None = field(default=None, kw_only=True)

    @property
    def overhead(self) -> int:
        """The positions of a slot that hold no speech."""
        return self.length + self.lead

    def split(self) -> "tuple[Prompt, ...]":
        """The passes that speak it. A model that speaks a sentence at a time gives one for each."""
        return (self,)

    def retry(self, frames: int) -> "Prompt | None":
        """The prompt for another attempt, if speech of this length is not to be trusted and one is left."""
        return None

    def after(self, latents: np.ndarray) -> "Prompt":
        """This prompt, with `latents` as the speech so far: the model goes on from there, in that voice."""
        raise NotImplementedError

    def check_fits(self, capacity: int) -> None:
        if self.overhead + 2 > capacity:
            raise InputError(
                f"The prompt takes {self.overhead:,} positions, and a slot holds {capacity:,} for prompt and speech "
                "together. Shorten the clip, its transcript or the instruction, or raise the maximum length."
            )


class Frontend(Protocol):
    """A subclass need write only `prepare`. The last four members serve to cut a text that is too long for a slot."""

    @property
    def clips(self) -> ClipEncoder:
        """Raises InputError if this checkpoint cannot clone."""
        raise InputError("This model cannot clone a voice.")

    def prepare(self, request: Request) -> Prompt:
        """Raises InputError if this checkpoint cannot serve `request`. Any file that it names has been read."""

    normalizes: bool = False  # numbers are spelt out before `prepare`, unless the request says otherwise
    controls_speed: bool = False  # `prepare` applies `request.speed`. Otherwise the engine stretches the audio

    frames_per_token: int = 0  # of slow speech. With 0 the engine never cuts a text
    pass_tokens: int | None = None  # a text with more tokens is cut, also if a slot would hold it

    def count_tokens(self, text: str) -> int:
        return len(text)

    def fixes_voice(self, request: Request) -> bool:
        """Whether two passes with these settings speak in the same voice."""
        return True


@dataclass(frozen=True, kw_only=True)
class Family:
    name: str
    title: str
    frontend: Callable[[Path], Frontend] | None = None  # None for a model that takes tokens and no text
    decoder: Callable[..., Decoder]  # given the checkpoint, a Target, a GraphPool, the Buckets and any options
    prompt: type[Prompt]
    decoder_options: tuple[str, ...] = ()  # settings that are fixed at start-up
    request_options: tuple[str, ...] = ()  # those that a server takes from a request's `extra_params`
    long_prompt_options: Mapping[str, Any] = field(default_factory=dict)  # with which a long text fills the KV cache
    streaming_options: Mapping[str, Any] = field(
        default_factory=dict
    )  # with which a whole speech equals a streamed one
    releases: Mapping[str, str] = field(default_factory=dict)  # for `make-checkpoint`: each name, and a short one
    synthesise_checkpoint: Callable[[str, Path, str, int, int | None], None] | None = None
    # For `estimate`: writes a release's configs and a tokenizer, but no weights, into a folder.
    write_configs: Callable[[str, Path], None] | None = None
