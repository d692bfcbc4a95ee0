"""Checks that torch and vLLM can be imported. Each import runs in a child process with a deadline."""

import signal
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from npu_tts.doctor.check import Check
from npu_tts.platform import child, releases
from npu_tts.platform.host import has_cann

_MODULES = {"torch": "torch", "torch-npu": "torch_npu", "vllm": "vllm", "vllm-omni": "vllm_omni"}
# A hung import shows its stack just before it is killed. The working folder must not shadow a package.
_PROGRAM = """
import faulthandler, os, sys
sys.path.remove("")
faulthandler.enable()
faulthandler.dump_traceback_later({seconds})
os.environ["VLLM_NO_USAGE_STATS"] = "1"
from npu_tts.platform.host import hide_unusable_torch_npu
hide_unusable_torch_npu()
import {module}
os._exit(0)
"""


def checks(deadline: float) -> Iterator[Check]:
    modules = [module for package, module in _MODULES.items() if releases.installed(package)]
    if "torch_npu" in modules and not has_cann():
        fix = "A program of your own can import torch and transformers after npu_tts.hide_unusable_torch_npu()."
        yield Check("imports", "note", "torch_npu was not tried: CANN's libraries are not on the library path.", fix)
        modules.remove("torch_npu")
    with ThreadPoolExecutor() as pool:
        yield from pool.map(lambda module: _try(module, deadline), modules)


def _try(module: str, deadline: float) -> Check:
    program = _PROGRAM.format(module=module, seconds=0.9 * deadline)
    status, output = child.run([sys.executable, "-c", program], deadline)
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    fix, facts = f"Run `python -c 'import {module}'` for the full output.", {"module": module, "output": output[-4000:]}
    if status == 0:
        return Check("imports", "ok", f"import {module} works.")
    if status is None:
        where = next((f", at {line}" for line in lines if line.startswith("File ") and "<frozen" not in line), "")
        return Check("imports", "error", f"import {module} hangs after {deadline:g} s{where}.", fix, facts)
    if status < 0:
        return Check("imports", "error", f"import {module} crashes: {signal.strsignal(-status)}.", fix, facts)
    cause = next((line for line in reversed(lines) if "Error" in line.partition(":")[0]), "".join(lines[-1:]))
    return Check("imports", "error", f"import {module} fails: {cause[:300] or f'exit status {status}'}", fix, facts)
