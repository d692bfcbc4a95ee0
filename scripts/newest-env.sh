#!/usr/bin/env bash
# newest-env.sh DIR BASE: what pip installs today for npu-tts[dryrun,piper], with no pin, after a CPU build of torch.
# That torch is linked from the environment BASE. tests/test_package.py adds the built wheel.
set -euo pipefail
root=$(dirname "$(dirname "$(readlink -f "$0")")")
purelib() { "$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }

"$2/bin/python" -m venv --clear "$1"
base=$(purelib "$2")
for name in torch torchgen functorch; do
    cp --recursive --link "$base/$name" "$(purelib "$1")" 2>/dev/null || cp --recursive --no-clobber "$base/$name" "$(purelib "$1")"
done
cp --recursive "$base"/torch-*.dist-info "$(purelib "$1")"

# From a copy, since a build writes into its source.
source=$(mktemp --directory)
trap 'rm -rf "$source"' EXIT
cp --recursive "$root"/{pyproject.toml,README.md,LICENSE,npu_tts} "$source"
"$1/bin/python" -m pip install --quiet --no-compile "$source[dryrun,piper]"
