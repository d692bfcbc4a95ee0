"""The dry run runs the unmodified torch-npu on a stand-in for CANN, and computes the values on the CPU.

In the `npu-tts dry-run` process, `launcher` builds the stand-in (`wheels`, `build`, `runtime.c`), starts the command,
and reports what it did (`report`, `budget`, `summary`).

In each Python process of the command, `boot` calls `startup`, which installs the dispatch mode of `dispatch`. That
mode gives each operator its values (`values`, `data_dependent`, `generators`, `vendor`), and `capture` replays graphs.
`transfer` runs programs that were written for CUDA, and `vllm_patches` lets vLLM start. `antipatterns`, `limits`,
`frozen_values` and `cuda_imports` record `findings`. `injection` causes the `faults` that the user asked for.
`clock` estimates the time of each kernel in the `launch_log`, and adds it to the `accounts`. `no_values` takes the
place of the dispatch mode where only counts and times are wanted.
"""

from npu_tts.dryrun.counters import counting

__all__ = ["counting"]
