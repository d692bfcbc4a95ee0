"""The cache and the order of fallbacks, with scripted trial processes in the place of the child."""

import fcntl
import json
import os
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

import npu_tts
from npu_tts import InputError, NpuTtsError
from npu_tts.engine.selfcheck import cache, check, key
from npu_tts.engine.selfcheck.journal import Entry
from npu_tts.engine.spec import EngineSpec
from npu_tts.options import Options

SWIGLU = "swiglu:npu_swiglu"
NOBODY = 65534


class Card:
    """Fails at each of `faults` that is not barred, and compiles a kernel on the way."""

    def __init__(self, cache):
        self.cache, self.key, self.children = cache, {"chip": "910B3"}, 0
        self.faults = [Entry(SWIGLU, "running", outcome="wrong", message="was off")]

    def run_trials(self, spec, known, deadline, log, seconds):
        self.children += 1
        time.sleep(0.05)
        Path(os.environ["TRITON_CACHE_DIR"]).mkdir(exist_ok=True)
        if not self.kernel.exists():
            self.kernel.write_text("compiled")
        return next((fault for fault in self.faults if fault.path not in known.barred), Entry(outcome="passed"))

    @property
    def kernel(self):
        return Path(os.environ["TRITON_CACHE_DIR"], "kernel")

    @property
    def file(self):
        return next(self.cache.glob("self-check/*/verdicts.json"))

    def start(self):
        return check.run_self_check(EngineSpec("", self.cache, Options(device="npu:0"))).policy


@pytest.fixture
def card(monkeypatch):
    card = Card(Path(tempfile.mkdtemp()))  # not below pytest's folder, which no other user may enter
    monkeypatch.setenv("NPU_TTS_CACHE", str(card.cache))
    monkeypatch.setenv("TRITON_CACHE_DIR", "")
    monkeypatch.setattr(check, "run_trials", card.run_trials)
    monkeypatch.setattr(check.compiled, "obstacle", lambda options: "this chip has none")
    monkeypatch.setattr(check, "key_of", lambda spec: card.key)
    yield card
    shutil.rmtree(card.cache)


@contextmanager
def read_only(folder):
    """Root may write anywhere, so it acts as another user meanwhile."""
    paths, user = [folder, *folder.rglob("*")], os.geteuid()
    for path in paths:
        path.chmod(0o555)
    os.seteuid(user or NOBODY)
    try:
        with pytest.raises(PermissionError):
            (folder / "probe").touch()
        yield
    finally:
        os.seteuid(user)
        for path in paths:
            path.chmod(0o755)


def test_verdicts_and_kernels_are_kept_by_key(card):
    assert card.start().barred == card.start().barred == {SWIGLU: "failed the self-check: it was off"}
    assert (card.children, card.kernel.parents[1]) == (2, card.file.parent)
    card.key, card.faults = {"chip": "A3"}, []
    assert (card.start().barred, card.children) == ({}, 3)


DAMAGE = {
    "empty": lambda data: b"",
    "cut": lambda data: data[:-40],
    "binary": lambda data: bytes(range(256)),
    "another type": lambda data: b"[1]",
    "deep": lambda data: b"[" * 100_000,
    "a fault lost": lambda data: json.dumps(json.loads(data) | {"failed": {}}).encode(),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_checked_again_and_replaced(card, caplog, damage):
    card.start()
    card.file.write_bytes(DAMAGE[damage](card.file.read_bytes()))
    assert SWIGLU in card.start().barred and "cannot be trusted" in caplog.text
    assert (card.start().summary, card.children) == ("1 fault, from the cache", 4)


def test_another_version_of_the_format_is_not_read(card, monkeypatch):
    card.start()
    monkeypatch.setattr(cache, "FORMAT_VERSION", 2)
    assert "cache" not in card.start().summary


def test_verdicts_of_version_1_still_open(card):
    content = {"version": 1, "key": card.key, "complete": True, "failed": {SWIGLU: "was off"}, "kernels": {}}
    (folder := cache.VerdictCache(card.key).folder).mkdir(parents=True)
    (folder / "verdicts.json").write_text(json.dumps(content | {"digest": cache.digest(content)}))
    assert (card.start().barred, card.children) == ({SWIGLU: "was off"}, 0)


def test_a_verdict_vouches_only_for_the_trials_that_gave_it(tmp_path, monkeypatch):
    trials = shutil.copytree(Path(check.__file__).parent, tmp_path / "engine" / "selfcheck")
    monkeypatch.setattr(npu_tts, "__file__", str(tmp_path / "__init__.py"))
    monkeypatch.setattr(torch.cpu, "get_device_name", str, raising=False)
    spec = EngineSpec("", tmp_path, Options(device="cpu"))
    strong = cache.VerdictCache(key.key_of(spec)).folder
    assert cache.VerdictCache(key.key_of(spec)).folder == strong
    (trials / "attention.py").unlink()
    assert cache.VerdictCache(key.key_of(spec)).folder != strong


def test_a_damaged_kernel_is_compiled_again(card):
    card.start()
    card.kernel.write_text("compil")
    card.start()
    assert card.kernel.read_text() == "compiled"


def test_a_read_only_cache_is_read(card):
    card.start()
    with read_only(card.cache):
        assert card.start().summary == "1 fault, from the cache"
        assert card.kernel.read_text() == "compiled"


def test_an_empty_read_only_cache_costs_a_check_and_says_so(card):
    with read_only(card.cache):
        policy = card.start()
    assert SWIGLU in policy.barred and "not kept" in policy.summary and "Permission denied" in policy.summary


def test_simultaneous_first_starts_check_once(card):
    with ThreadPoolExecutor(4) as threads:
        assert all(SWIGLU in policy.barred for policy in threads.map(lambda _: card.start(), range(4)))
    assert card.children == 2


def test_a_start_that_never_lets_go_is_not_waited_for(card, monkeypatch):
    monkeypatch.setenv("NPU_TTS_SELF_CHECK_SECONDS", "0.05")
    card.start()
    with card.file.with_name("lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert SWIGLU in card.start().barred


def test_an_interrupted_check_keeps_what_it_has_found(card, monkeypatch):
    def interrupted(*args):
        if card.children:
            raise KeyboardInterrupt
        return card.run_trials(*args)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(check, "run_trials", interrupted)
        card.start()
    assert SWIGLU in card.start().barred and card.children == 2


def test_a_transient_fault_is_tried_again_and_a_persistent_one_is_not(card):
    card.faults.append(Entry("graph:frame", "being captured", outcome="raised", message="NPU out of memory."))
    assert set(card.start().barred) == {SWIGLU, "graph:frame"}
    card.faults = []
    assert (set(card.start().barred), card.children) == ({SWIGLU}, 4)


@pytest.mark.parametrize(
    ("entry", "kind", "message", "children"),
    [
        (Entry("", "loading", outcome="died", message="Aborted"), NpuTtsError, "Even on plain PyTorch", 2),
        (Entry(outcome="died", message="Aborted"), NpuTtsError, "NPU_TTS_SELF_CHECK=0 starts without it", 1),
        (Entry("", outcome="InputError", message="A tensor is missing."), InputError, "^A tensor is missing", 1),
    ],
)
def test_where_no_fallback_is_left_nothing_is_cached(card, entry, kind, message, children):
    card.faults = [entry]
    with pytest.raises(kind, match=message):
        card.start()
    assert card.children == children and not list(card.cache.rglob("verdicts.json"))
