"""The dry run: the unmodified torch-npu on a stand-in for CANN.

Outside the command, `launcher` builds the stand-in (`build`, `runtime.c`) and adds up what it counted (`report`).
Inside, `boot` attaches `shadow`, which gives every operator its values on the CPU (`values`, `vendor`), and
`capture`, which gives graphs their replay. `sabotage` carries out the `faults` that were asked for.
"""

from npu_tts.dryrun.report import counting

__all__ = ["counting"]
