#!/usr/bin/env bash
# Records a model without and with its fast paths, and compares the two stage by stage.
#   profiling/compare.sh MODEL FOLDER [options of `npu-tts profile record`]
set -euo pipefail
[ $# -ge 2 ] || { echo "Usage: $0 MODEL FOLDER [OPTIONS]" >&2; exit 2; }
model=$1 folder=$2
shift 2

npu-tts profile record "$model" -o "$folder/plain" --html "$folder/plain.html" --eager --no-fused "$@"
npu-tts profile record "$model" -o "$folder/fast" --html "$folder/fast.html" --stage-graphs "$@"
npu-tts profile diff "$folder/plain" "$folder/fast" --html "$folder/diff.html"
