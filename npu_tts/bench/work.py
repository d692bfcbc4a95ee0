"""The requests of a benchmark, and the interface of the engine or server that answers them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from npu_tts.bench.traces import Json, Load

# Each is a reply of a voice agent, and takes three to eight seconds to speak.
TEXTS = (
    "Thank you for calling. How can I help you this morning?",
    "您好，您的快递已经到达小区门口，请在今天下午六点之前领取。",
    "The train to the airport leaves from platform four in twelve minutes, and it stops only once on the way.",
    "I have moved your appointment to Thursday at half past ten.",
    "明天多云转小雨，最高气温十八度，出门请记得带伞，路上注意安全，祝您一天顺利。",
    "Turn left after the bridge, then follow the river until you see the old market on your right.",
    "Sorry, I did not catch that. Could you read me the last four digits again?",
    "Your order has left our warehouse and should reach you by Friday. We will send a message when it is near.",
)
ENGLISH = tuple(text for text in TEXTS if text.isascii())


def texts_for(accepts: Callable[[str], bool]) -> tuple[str, ...]:
    """Our own texts, without the Chinese ones if the model refuses those."""
    return TEXTS if accepts(next(text for text in TEXTS if text not in ENGLISH)) else ENGLISH


@dataclass(frozen=True)
class Workload:
    """The n-th request of every load is the same, so loads and runs can be compared."""

    texts: tuple[str, ...] = TEXTS
    settings: Json = field(default_factory=dict)  # fields of a `Request`
    seed: int | None = None  # of the first request; each later one takes the next

    def request(self, index: int) -> tuple[str, Json]:
        seeded = {} if self.seed is None else {"seed": self.seed + index}
        return self.texts[index % len(self.texts)], self.settings | seeded


class Backend(Protocol):
    work: Workload

    def accepts(self, text: str) -> bool:
        """False if the backend is known to refuse this text."""

    def facts(self) -> Json:
        """What is being measured: the keys of `facts.of_engine`, as far as they are known."""

    def serve(self, load: Load) -> None:
        """Return once the load is done, with nothing left running. Raises InputError if a request is refused."""

    def launches(self) -> Json | None:
        """The counts per frame, or None if they are not known."""
