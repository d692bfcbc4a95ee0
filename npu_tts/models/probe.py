"""Teacher forcing that adds nothing to a graph.

A model makes choices: it samples a code, or rounds its state. A last bit can tip one, and two right runs then go their
own ways. So a probe records each choice of one engine with the scores behind it, and dictates them to another.

A graph leaves its scores in its own memory, and a probe only keeps that memory from being reused. So the recorded
engine runs the kernels that it always does. The one dictated to must be eager.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils._pytree import tree_map_only

from npu_tts.graph import Graphed, GraphPool


class Choice(NamedTuple):
    """The first dimension of both tensors is the row."""

    name: str
    scores: Tensor
    picked: Tensor | None  # None where the scores themselves are fed back. Under dictation, from the dictated scores


Tape = list[Choice]  # of one request, in order


class Probe:
    def __init__(self) -> None:
        self.tapes: dict[int, Tape] | None = None
        self.script: Iterator[Choice] = iter(())
        self.made: list[Choice] = []  # by the call in progress

    @contextmanager
    def attaching(self) -> Iterator[None]:
        """Attaches to the engine that is built in this block."""
        with _setting(_ATTACHING, self):
            yield

    @contextmanager
    def recording(self, script: Iterable[Choice] = ()) -> Iterator[dict[int, Tape]]:
        """Yields each request's tape by its seed, on the host once the block ends.

        A `script` is dictated to the block's one request, for as long as it lasts.
        """
        tapes: dict[int, Tape] = defaultdict(list)
        self.tapes = tapes
        self.script = iter(script)
        try:
            yield tapes
        finally:
            self.tapes, self.script = None, iter(())
        tapes.update(tree_map_only(Tensor, Tensor.cpu, dict(tapes)))


_ATTACHING: ContextVar[Probe | None] = ContextVar("attaching", default=None)
_RUNNING: ContextVar[Probe | None] = ContextVar("running", default=None)


@contextmanager
def _setting(variable: ContextVar[Probe | None], probe: Probe) -> Iterator[None]:
    token = variable.set(probe)
    try:
        yield
    finally:
        variable.reset(token)


def choose(name: str, scores: Tensor, pick: Callable[[Tensor], Tensor] | None = None) -> Tensor:
    """`pick(scores)`, or with no `pick` the scores, unless a probe dictates otherwise."""
    probe = _RUNNING.get()
    given = next(probe.script, None) if probe else None
    basis = scores if given is None else given.scores.to(scores.device)
    picked = pick(basis) if pick else None
    if probe:
        probe.made.append(Choice(name, scores, picked))
    if picked is None:
        return basis
    return picked if given is None or given.picked is None else given.picked.to(scores.device)


def _shapes(args: Sequence[Any]) -> Hashable:
    return tuple(arg.shape if isinstance(arg, Tensor) else arg for arg in args)


class Probed(Graphed):
    """A graphed function that makes choices and returns nothing."""

    def __init__(
        self, function: Callable[..., None], examples: Iterable[Sequence[Any]], *, pool: GraphPool, name: str
    ) -> None:
        self._probe = probe = _ATTACHING.get()
        self._choices: dict[Hashable, list[Choice]] = {}  # a capture is the last call of its shapes that Python sees

        def watched(*args: Any) -> None:
            assert probe
            self._choices[_shapes(args)] = probe.made = []
            with _setting(_RUNNING, probe):
                function(*args)

        super().__init__(watched if probe else function, examples, pool=pool, name=name)

    def run_for(self, prompts: Iterable[Any], *args: Any, positions: int | None = None) -> None:
        """Call, with a row for each prompt and then idle ones. A prefill's `positions` are those before its padding."""
        self(*args)
        if self._probe is None or self._probe.tapes is None:
            return
        # Copies on the device, so that the host runs as far ahead of it as it always does.
        choices = tree_map_only(Tensor, lambda tensor: _kept(tensor, positions), self._choices[_shapes(args)])
        for row, prompt in enumerate(prompts):
            self._probe.tapes[prompt.seed] += [
                Choice(name, scores[row : row + 1], None if picked is None else picked[row : row + 1])
                for name, scores, picked in choices
            ]


def _kept(tensor: Tensor, positions: int | None) -> Tensor:
    copy = tensor.clone()
    if positions is not None and positions < copy.shape[1]:
        copy[:, positions:].zero_()
    return copy
