"""Gets the verdicts for an engine: from the cache, or from as many trial processes as it takes."""

import logging
import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from npu_tts import ops
from npu_tts.engine.selfcheck import compiled
from npu_tts.engine.selfcheck.cache import VerdictCache
from npu_tts.engine.selfcheck.journal import Entry
from npu_tts.engine.selfcheck.key import key_of
from npu_tts.engine.selfcheck.process import report_progress, run_trials
from npu_tts.engine.selfcheck.verdicts import DEADLINE_VARIABLE, Verdicts
from npu_tts.engine.spec import EngineSpec
from npu_tts.errors import InputError, NpuTtsError
from npu_tts.graph import static_kernels
from npu_tts.ops.contract import Operator
from npu_tts.ops.policy import FastPathPolicy, graph_path, implementation_path
from npu_tts.options import PATH_GROUPS, switched_off

logger = logging.getLogger(__name__)

_DEADLINE = 120.0  # seconds for one trial. vLLM-Omni gives a stage 300 s to start, and one hang should fit in that
_DEADLINES_TO_WAIT = 6  # for another start that is running the same check
_KERNEL_VARIABLE = "TRITON_CACHE_DIR"
_our_kernel_folders: set[str] = set()
_POLICY: ContextVar[type[FastPathPolicy]] = ContextVar("policy", default=FastPathPolicy)


@dataclass(frozen=True)
class CheckResult:
    policy: FastPathPolicy
    seconds: float | None = None  # None if the self-check was skipped
    forget: Callable[[], None] = lambda: None  # deletes the cached verdicts, if the device fails in spite of them


@contextmanager
def using_policy(kind: type[FastPathPolicy]) -> Iterator[None]:
    """An engine that is built in this block gets a policy of this class."""
    token = _POLICY.set(kind)
    try:
        yield
    finally:
        _POLICY.reset(token)


def run_self_check(spec: EngineSpec) -> CheckResult:
    """Call it before any weights are on the device. The child loads the model, and has ended when this returns."""
    options, deadline = spec.options, _deadline()
    check_names(options.off)
    off = dict.fromkeys(options.off, "is switched off")
    if options.device == "cpu" or not options.self_check:
        summary = "not needed on cpu" if options.device == "cpu" else switched_off("self_check")
        return CheckResult(_POLICY.get()(off, summary=summary))
    started, cache = time.perf_counter(), VerdictCache(key_of(spec))
    with cache.locked(_DEADLINES_TO_WAIT * deadline):
        _keep_kernels_in(cache.kernels)
        verdicts = cache.read()
        if not (cached := verdicts.complete):
            _run_until_passed(spec, off, verdicts, cache, deadline)
    seconds, findings = time.perf_counter() - started, verdicts.findings
    summary = f"{len(findings)} fault{'s' * (len(findings) > 1)}" if findings else "passed"
    summary += ", from the cache" if cached else f" in {seconds:.0f} s"
    if cache.write_error and not cached:
        summary += f", and not kept: {cache.write_error}"
    for finding in findings:
        logger.warning("Fault: %s.", finding)
    policy = _POLICY.get()(verdicts.failed | off, verdicts.graph_limit, True, summary, findings, verdicts.picks)
    if str(options.device).startswith("npu"):
        obstacle = compiled.obstacle(options)
        policy.remarks["static kernels"] = f"not used: {obstacle}" if obstacle else verdicts.compiled_remark
    if verdicts.compiled:
        chosen = FastPathPolicy(policy.barred).using(verdicts.compiled, cache.kernels)
        policy.barred, policy.compiled = chosen.barred, chosen.compiled
        static_kernels.select(cache.kernels / verdicts.compiled.folder)
    return CheckResult(policy, seconds, cache.forget)


def _run_until_passed(
    spec: EngineSpec, off: dict[str, str], verdicts: Verdicts, cache: VerdictCache, deadline: float
) -> None:
    """A fault may corrupt its process, so a new child follows each one. The last child tries exactly what is used."""
    report_progress(f"Checking the fast paths on this device. Only the first start does this. The log is {cache.log}.")
    cache.log.write_bytes(b"")

    def trial(known: FastPathPolicy, seconds: float | None = None) -> Entry:
        return run_trials(spec, known, deadline, cache.log, seconds)

    try:
        while not verdicts.complete:
            cache.write(verdicts)  # if a server's timeout ends this start, the next one continues from here
            entry = trial(known := FastPathPolicy(verdicts.failed | off, verdicts.graph_limit, picks=verdicts.picks))
            verdicts.complete, verdicts.picks = entry.outcome == "passed", entry.picks
            if entry.outcome == "again":
                report_progress("NZ weights are faster. Checking the model with them, in a new process.")
            elif not verdicts.complete:
                verdicts.add(entry, spec.options.fused, cache.log)
                report_progress(f"A fault in {entry.path or 'the model'}. Checking again, in a new process.")
    except NpuTtsError:
        cache.forget()  # if nothing works on this card, the verdicts on single paths mean nothing
        raise
    if not compiled.obstacle(spec.options):
        report_progress("Trying static kernels. This takes minutes, and --no-static-kernels leaves it out.")
        compiled.choose(verdicts, entry, known, trial, cache.kernels, unlimited=bool(spec.options.static_kernels))
    cache.write(verdicts)
    report_progress("The self-check is done. Loading the model and capturing its graphs.")


def _keep_kernels_in(folder: Path) -> None:
    """Triton reads the variable at each compilation, here and in the child. A folder that the user chose stays."""
    if os.environ.get(_KERNEL_VARIABLE, "") in {"", *_our_kernel_folders}:
        os.environ[_KERNEL_VARIABLE] = str(folder)
        _our_kernel_folders.add(str(folder))


def check_names(paths: tuple[str, ...]) -> None:
    """The names of graphs depend on the model, so `EngineSpec.build` checks those."""
    operators = [value for value in vars(ops).values() if isinstance(value, Operator)]
    pairs = [(operator, each) for operator in operators for each in operator.implementations]
    names = sorted({each.name for pair in pairs for each in pair} | {operator.name for operator in operators})
    known = {*names, *(implementation_path(*pair) for pair in pairs)}
    if unknown := [path for path in paths if path not in known and not path.startswith(graph_path(""))]:
        raise InputError(
            f"There is no fast path {unknown[0]!r} to switch off. Use {', '.join(PATH_GROUPS)}, graph:FUNCTION, "
            f"OPERATOR:IMPLEMENTATION, or the name of an operator or an implementation: {', '.join(names)}."
        )


def _deadline() -> float:
    setting = os.environ.get(DEADLINE_VARIABLE, "").strip()
    try:
        seconds = float(setting or _DEADLINE)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise InputError(f"{DEADLINE_VARIABLE} must be a number of seconds above 0, not {setting!r}.")
    return seconds
