#!/usr/bin/env bash
# serving-env.sh DIR CONSTRAINTS: vllm, vllm-ascend and vLLM-Omni with npu-tts, for a machine with no card.
set -euo pipefail
root=$(dirname "$(dirname "$(readlink -f "$0")")")
prefix=$(readlink -m "$1") pins=$2
command -v micromamba >/dev/null || { echo "The serving environment needs micromamba on PATH." >&2; exit 1; }

# torch-npu needs a CPU build of torch 2.10, and conda-forge has one.
[ -d "$prefix/conda-meta" ] && verb=install || verb=create
micromamba "$verb" --yes --quiet --prefix "$prefix" --channel conda-forge \
    python=3.11 pip 'pytorch=2.10.*=cpu_generic*' 'numpy<2.5'

# No matching set resolves from the packages' own metadata, which asks for CUDA and for CANN's tools.
install() { "$prefix/bin/python" -m pip install --quiet --no-deps --constraint "$pins" "$@"; }
install --requirement "$root/scripts/serving-env.lock" transformers torch-npu torchaudio torchvision vllm vllm-omni
SOC_VERSION=ascend910b1 COMPILE_CUSTOM_KERNELS=0 install --no-build-isolation --no-binary vllm-ascend vllm-ascend
install --no-build-isolation --editable "$root"
"$prefix/bin/python" -m pip install --quiet pytest

# These three wheels are CUDA builds. Only their Python is used, and torchvision's must not expect its operators.
packages=$("$prefix/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
find "$packages/vllm" "$packages/torchaudio" "$packages/torchvision" -name '*.so' -delete
sed -i -E '/^@torch\.library\.register_fake\("torchvision::q?nms"\)/d' "$packages/torchvision/_meta_registrations.py"
