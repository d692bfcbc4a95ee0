"""Speeds up a model that npu-tts does not know.

`optimizer` visits each module of the model. Each operator has a file with a subclass of `swap.Swap`. A swap replaces
one method of one object or, through `rebinding`, a function that the method calls. It first runs the model's own code
on sample input (`probe`). If that matches the operator, it uses the best implementation for the device
(`implementations`). To catch steps that name no function, such as `a + b`, a swap also edits the source of the method's
copy (`rewriting`).
"""

from npu_tts.porting.optimizer import optimize, restore
from npu_tts.porting.report import Change, Report, Skip

__all__ = ["Change", "Report", "Skip", "optimize", "restore"]
