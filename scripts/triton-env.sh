#!/usr/bin/env bash
# triton-env.sh DIR BASE: Triton and Huawei's compiler, to check our kernels on a machine with no card.
# torch and pytest come from the environment BASE. Triton cannot go in there: torch and vLLM would try to use it.
set -euo pipefail
root=$(dirname "$(dirname "$(readlink -f "$0")")")
prefix=$(readlink -m "$1")
purelib() { "$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }
install() { "$prefix/bin/python" -m pip install --quiet --no-deps --constraint "$root/constraints/triton.txt" "$@"; }

"$2/bin/python" -m venv "$prefix"
borrowed=$(purelib "$prefix")/base.pth
rm -f "$borrowed"  # pip must not see the base's numpy
install triton-ascend ascendnpu-ir numpy pybind11
printf '%s\n' "$root" "$(purelib "$2")" > "$borrowed"
