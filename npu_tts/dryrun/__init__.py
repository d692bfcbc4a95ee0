"""The dry run: the unmodified torch-npu on a stand-in for CANN.

Outside the command, `launcher` builds the stand-in (`wheels`, `build`, `runtime.c`) and adds up what it counted
(`report`, `budget`, `summary`). Inside, `boot` starts `inside`, which attaches `shadow`. That gives every operator its
values on the CPU (`values`, `sized`, `generators`, `vendor`), and `capture` gives graphs their replay. `transfer` runs
a program that says `cuda`. `antipatterns`, `frozen` and `cuda_imports` record `findings`, and `spans` counts by module
and step, each in its process's `ledger`. `sabotage` carries out the `faults` that were asked for.
"""

from npu_tts.dryrun.report import counting

__all__ = ["counting"]
