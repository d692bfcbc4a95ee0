"""The parent's side: the verdicts for an order, from the store or from as many rehearsals as it takes."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from npu_tts.engine.selfcheck.child import rehearse
from npu_tts.engine.selfcheck.key import key_of
from npu_tts.engine.selfcheck.order import Order
from npu_tts.engine.selfcheck.progress import tell
from npu_tts.engine.selfcheck.store import Store
from npu_tts.engine.selfcheck.switches import WHOLE_PATHS, Switches
from npu_tts.engine.selfcheck.verdicts import Verdicts
from npu_tts.errors import NpuTtsError
from npu_tts.ops.referee import Referee

logger = logging.getLogger(__name__)

_KERNEL_VARIABLE = "TRITON_CACHE_DIR"
_DEADLINES_TO_WAIT = 6  # for another start that is checking the same
_our_kernel_folders: set[str] = set()
_REFEREE: ContextVar[type[Referee]] = ContextVar("referee", default=Referee)


@dataclass(frozen=True)
class Ruling:
    referee: Referee
    seconds: float | None = None  # None if the self-check is skipped
    forget: Callable[[], None] = lambda: None  # for when the device does not bear it out


@contextmanager
def refereed_by(kind: type[Referee]) -> Iterator[None]:
    """An engine that is built in this block gets its verdicts from a referee of this class."""
    token = _REFEREE.set(kind)
    try:
        yield
    finally:
        _REFEREE.reset(token)


def rule(order: Order, switches: Switches) -> Ruling:
    """Call it before any weights are on the device: the child loads the model, and has gone when this returns."""
    off = dict.fromkeys(switches.off - set(WHOLE_PATHS), "is switched off")
    if skipped := "not needed on cpu" if order.device == "cpu" else switches.skipped:
        return Ruling(_REFEREE.get()(off, summary=skipped))
    started, store = time.perf_counter(), Store(key_of(order, switches.off))
    with store.held(_DEADLINES_TO_WAIT * switches.deadline):
        _keep_kernels_in(store.kernels)
        verdicts = store.read()
        if not (cached := verdicts.complete):
            _examine(order, off, verdicts, store, switches.deadline)
    seconds, findings = time.perf_counter() - started, verdicts.findings
    summary = f"{len(findings)} fault{'s' * (len(findings) > 1)}" if findings else "passed"
    summary += ", from the cache" if cached else f" in {seconds:.0f} s"
    if store.unkept and not cached:
        summary += f", and not kept: {store.unkept}"
    for finding in findings:
        logger.warning("Fault: %s.", finding)
    referee = _REFEREE.get()(verdicts.barred | off, verdicts.graph_limit, True, summary, findings)
    return Ruling(referee, seconds, store.forget)


def _examine(order: Order, off: dict[str, str], verdicts: Verdicts, store: Store, deadline: float) -> None:
    """A fault may poison its process, so each one gets a new child. The last tries exactly what will be used."""
    tell("Checking the fast paths on this device, which only a first start does. The log is %s.", store.log)
    store.log.write_bytes(b"")
    try:
        while not verdicts.complete:
            store.write(verdicts)  # a start that is cut short, as by a server's timeout, is carried on by the next
            entry = rehearse(order, Referee(verdicts.barred | off, verdicts.graph_limit), deadline, store.log)
            verdicts.complete = entry.outcome == "passed"
            if not verdicts.complete:
                verdicts.add(entry, order.forms["fused"], store.log)
                tell("A fault in %s. Checking again, in a new process.", entry.path or "the model")
    except NpuTtsError:
        store.forget()  # on a card where nothing works, no path is to blame
        raise
    store.write(verdicts)
    tell("The self-check is done. Loading the model and capturing its graphs.")


def _keep_kernels_in(folder: Path) -> None:
    """Triton reads the variable at each compilation, here and in the child. A folder that the user chose stays."""
    if os.environ.get(_KERNEL_VARIABLE, "") in {"", *_our_kernel_folders}:
        os.environ[_KERNEL_VARIABLE] = str(folder)
        _our_kernel_folders.add(str(folder))
