#!/usr/bin/env bash
# release-env.sh PYTHON DIR RELEASE: another release of vLLM-Omni with its vllm and vllm-ascend, to lay over the serving
# environment through PYTHONPATH. That runs the config loaders of each, and our pipeline where it is supported.
set -euo pipefail
python=$1 target=$2
pins=$(dirname "$(dirname "$(readlink -f "$0")")")/constraints/vllm-omni-$3.txt
pinned() { grep -E "^($1)==" "$pins" || true; }
install() { "$python" -m pip install --quiet --no-deps --no-compile --target "$target" "$@"; }

rm -rf "$target"
install $(pinned 'vllm|vllm-omni') diskcache pydub  # 0.16 imports these two
if [ -n "$(pinned vllm-ascend)" ]; then
    SOC_VERSION=ascend910b1 COMPILE_CUSTOM_KERNELS=0 install --no-build-isolation --no-binary vllm-ascend $(pinned vllm-ascend)
fi
find "$target/vllm" -name '*.so' -delete
