"""Teacher forcing that adds no operator to a graph.

A model makes choices: it samples a code, or rounds its state. A difference in the last bit can change a choice, and two
correct runs then diverge. So a probe records each choice of one engine with its scores, and forces them on another
engine.

A graph leaves its scores in its own memory, and a probe only stops that memory from being reused. So the recorded
engine runs its usual kernels. The forced engine must be eager.
"""

from collections import defaultdict, deque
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
    picked: Tensor | None  # None if the scores themselves are fed back. When forced, it comes from the forced scores


Tape = list[Choice]  # the choices of one request, in order


def _by_name(tape: Iterable[Choice]) -> dict[str, deque[Choice]]:
    """Only choices of one name keep their order, since timing may decide how two stages take turns."""
    named: dict[str, deque[Choice]] = defaultdict(deque)
    for choice in tape:
        named[choice.name].append(choice)
    return named


def paired(first: Tape, second: Tape) -> Iterator[tuple[Choice, Choice]]:
    """The choices that both runs made, in the order of the first."""
    others = _by_name(second)
    return ((choice, others[choice.name].popleft()) for choice in first if others[choice.name])


class Probe:
    def __init__(self) -> None:
        self.tapes: dict[int, Tape] | None = None
        self.forced = _by_name(())
        self.made: list[Choice] = []  # the choices of the call in progress

    @contextmanager
    def attaching(self) -> Iterator[None]:
        """Attach this probe to the engine that is built in the block."""
        with _setting(_ATTACHING, self):
            yield

    @contextmanager
    def recording(self, forced: Iterable[Choice] = ()) -> Iterator[dict[int, Tape]]:
        """Yield each request's choices by its seed. They are moved to the host when the block ends.

        If `forced` is given, the block must run one request, which takes those choices until they run out.
        """
        tapes: dict[int, Tape] = defaultdict(list)
        self.tapes = tapes
        self.forced = _by_name(forced)
        try:
            yield tapes
        finally:
            self.tapes, self.forced = None, _by_name(())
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
    """Return `pick(scores)`, or the scores if there is no `pick`. A probe may force another result."""
    probe = _RUNNING.get()
    given = probe.forced[name].popleft() if probe and probe.forced[name] else None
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
    """A graphed function that makes choices."""

    def __init__(
        self, function: Callable[..., Any], examples: Iterable[Sequence[Any]], *, pool: GraphPool, name: str
    ) -> None:
        self._probe = probe = _ATTACHING.get()
        self.is_probed = probe is not None
        self._choices: dict[Hashable, list[Choice]] = {}  # by input shapes: those of the last call that ran in Python

        def watched(*args: Any) -> Any:
            assert probe
            self._choices[_shapes(args)] = probe.made = []
            with _setting(_RUNNING, probe):
                return function(*args)

        super().__init__(watched if probe else function, examples, pool=pool, name=name)

    def run_for(self, prompts: Iterable[Any], *args: Any, positions: Sequence[int] = ()) -> None:
        """Call with a row for each prompt, then idle rows. For a prefill, `positions` are their lengths."""
        self(*args)
        self.record(prompts, *args, positions=positions)

    def record(self, prompts: Iterable[Any], *args: Any, positions: Sequence[int] = ()) -> None:
        """Give any probe the choices of the call that has just been made with these arguments."""
        if self._probe is None or self._probe.tapes is None:
            return
        # Copy on the device, so that recording adds no wait.
        choices = tree_map_only(Tensor, lambda tensor: _kept(tensor, positions), self._choices[_shapes(args)])
        for row, prompt in enumerate(prompts):
            self._probe.tapes[prompt.seed] += [
                Choice(name, scores[row : row + 1], None if picked is None else picked[row : row + 1])
                for name, scores, picked in choices
            ]


def _kept(tensor: Tensor, positions: Sequence[int]) -> Tensor:
    copy = tensor.clone()
    for row, length in enumerate(positions):
        if length < copy.shape[1]:
            copy[row, length:].zero_()
    return copy
