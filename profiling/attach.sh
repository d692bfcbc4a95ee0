#!/usr/bin/env bash
# Attaches msprof to a running process for a few seconds, and reports on what it did meanwhile.
#   profiling/attach.sh PID FOLDER [SECONDS]
# PID is the process that uses the card. Start it with PROFILING_MODE=dynamic, and for stages also NPU_TTS_MSPROF=FOLDER.
set -euo pipefail
[ $# -ge 2 ] || { echo "Usage: $0 PID FOLDER [SECONDS]" >&2; exit 2; }
pid=$1 folder=$2 seconds=${3:-3}
mkdir -p "$folder"

{ echo start; sleep "$seconds"; echo stop; echo quit; } |
    msprof --dynamic=on --pid="$pid" --output="$folder" --task-time=l1 --runtime-api=on --aicpu=on --msproftx=on >&2
for capture in "$folder"/PROF_*; do
    [ -d "$capture/mindstudio_profiler_output" ] || msprof --export=on --output="$capture" >&2
    [ ! -f "$folder/npu-tts.jsonl" ] || cp "$folder/npu-tts.jsonl" "$capture"
done
npu-tts profile report "$folder" --html "$folder.html"
