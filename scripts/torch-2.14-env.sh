#!/usr/bin/env bash
# torch-2.14-env.sh DIR PYTHON: torch and torch-npu 2.14, to test the dry run on them.
set -euo pipefail
root=$(dirname "$(dirname "$(readlink -f "$0")")")

"$2" -m venv --clear "$1"
"$1/bin/python" -m pip install --quiet --no-compile torch==2.14.0 torch-npu==2.14.0 pytest scipy --editable "$root[piper]"

# Where pip has only a CUDA build, it is edited to act as a CPU build. It registers some allocator options, and torch-npu
# aborts when it registers them again. So they get other names here. Never do this to an environment with a GPU.
torch=$("$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/torch
if [ -f "$torch/lib/libc10_cuda.so" ]; then
    LC_ALL=C sed -i -E 's/pinned_|per_process_memo|release_lock_on_|graph_capture_re/\U&/g' "$torch/lib/libc10_cuda.so"
    sed -i -E 's/^(cuda: .*= ).*/\1None/; s/\+cu[0-9]+//' "$torch/version.py"
    "$1/bin/python" -m pip uninstall --quiet --yes triton
fi
