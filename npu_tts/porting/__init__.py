"""Speeding up a model that npu-tts does not know.

`optimizer` walks the model. Each operator has a file with its `swap`, which stands in for one method of one object, or
through `rebinding` for a function that the method calls. A swap runs the model's own code on samples (`probe`), and
only if that matches does it take the operator's implementation for the device (`implementations`).
"""

from npu_tts.porting.optimizer import optimize, restore
from npu_tts.porting.report import Change, Report, Skip

__all__ = ["Change", "Report", "Skip", "optimize", "restore"]
