"""The parent's side: the verdicts for an engine, from the store or from as many trial processes as it takes."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from npu_tts.engine.selfcheck.child import run_trials
from npu_tts.engine.selfcheck.key import key_of
from npu_tts.engine.selfcheck.progress import tell
from npu_tts.engine.selfcheck.spec import EngineSpec
from npu_tts.engine.selfcheck.store import Store
from npu_tts.engine.selfcheck.switches import WHOLE_PATHS, Switches
from npu_tts.engine.selfcheck.verdicts import Verdicts
from npu_tts.errors import NpuTtsError
from npu_tts.ops.policy import FastPathPolicy

logger = logging.getLogger(__name__)

_KERNEL_VARIABLE = "TRITON_CACHE_DIR"
_DEADLINES_TO_WAIT = 6  # for another start that is checking the same
_our_kernel_folders: set[str] = set()
_POLICY: ContextVar[type[FastPathPolicy]] = ContextVar("policy", default=FastPathPolicy)


@dataclass(frozen=True)
class Ruling:
    policy: FastPathPolicy
    seconds: float | None = None  # None if the self-check is skipped
    forget: Callable[[], None] = lambda: None  # for when the device does not bear it out


@contextmanager
def policyd_by(kind: type[FastPathPolicy]) -> Iterator[None]:
    """An engine that is built in this block gets its verdicts from a policy of this class."""
    token = _POLICY.set(kind)
    try:
        yield
    finally:
        _POLICY.reset(token)


def rule(spec: EngineSpec, switches: Switches) -> Ruling:
    """Call it before any weights are on the device: the child loads the model, and has gone when this returns."""
    off = dict.fromkeys(switches.off - set(WHOLE_PATHS), "is switched off")
    if skipped := "not needed on cpu" if spec.device == "cpu" else switches.skipped:
        return Ruling(_POLICY.get()(off, summary=skipped))
    started, store = time.perf_counter(), Store(key_of(spec, switches.off))
    with store.held(_DEADLINES_TO_WAIT * switches.deadline):
        _keep_kernels_in(store.kernels)
        verdicts = store.read()
        if not (cached := verdicts.complete):
            _examine(spec, off, verdicts, store, switches.deadline)
    seconds, findings = time.perf_counter() - started, verdicts.findings
    summary = f"{len(findings)} fault{'s' * (len(findings) > 1)}" if findings else "passed"
    summary += ", from the cache" if cached else f" in {seconds:.0f} s"
    if store.unkept and not cached:
        summary += f", and not kept: {store.unkept}"
    for finding in findings:
        logger.warning("Fault: %s.", finding)
    policy = _POLICY.get()(verdicts.barred | off, verdicts.graph_limit, True, summary, findings)
    return Ruling(policy, seconds, store.forget)


def _examine(spec: EngineSpec, off: dict[str, str], verdicts: Verdicts, store: Store, deadline: float) -> None:
    """A fault may poison its process, so each one gets a new child. The last tries exactly what will be used."""
    tell("Checking the fast paths on this device, which only a first start does. The log is %s.", store.log)
    store.log.write_bytes(b"")
    try:
        while not verdicts.complete:
            store.write(verdicts)  # a start that is cut short, as by a server's timeout, is carried on by the next
            entry = run_trials(spec, FastPathPolicy(verdicts.barred | off, verdicts.graph_limit), deadline, store.log)
            verdicts.complete = entry.outcome == "passed"
            if not verdicts.complete:
                verdicts.add(entry, spec.forms["fused"], store.log)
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
