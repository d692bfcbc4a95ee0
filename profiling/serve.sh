#!/usr/bin/env bash
# Starts vLLM-Omni on loopback, with a copy of a deploy config in which every stage has a profiler.
#   profiling/serve.sh MODEL CONFIG.yaml FOLDER [options of `vllm serve`]
# Then: npu-tts profile record --url http://localhost:8000 --server-dir FOLDER [--stage N]
set -euo pipefail
[ $# -ge 3 ] || { echo "Usage: $0 MODEL CONFIG.yaml FOLDER [OPTIONS]" >&2; exit 2; }
model=$1 config=$2
mkdir -p "$3"
folder=$(cd "$3" && pwd)
shift 3

python3 - "$config" "$folder" <<'PYTHON'
import sys
from pathlib import Path

import yaml

source, folder = map(Path, sys.argv[1:])
config = yaml.safe_load(source.read_bytes())
if not isinstance(config, dict) or not config.get("stages"):
    sys.exit(f"{source} lists no stages. Give a whole deploy config, such as one from stage_configs/.")
if "base_config" in config:
    config["base_config"] = str((source.parent / config["base_config"]).resolve())
for stage in config["stages"]:
    stage["profiler_config"] = {"profiler": "torch", "torch_profiler_dir": str(folder), "torch_profiler_with_stack": False}
(folder / "profiled.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
PYTHON

export VLLM_CUSTOM_SCOPES_FOR_PROFILING=1 # stock's own ranges
exec vllm serve "$model" --omni --host 127.0.0.1 --deploy-config "$folder/profiled.yaml" "$@"
