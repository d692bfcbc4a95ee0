#!/usr/bin/env bash
# entrypoint.sh ARGS...: runs `npu-tts ARGS...` with CANN's variables. It replaces this shell, so it gets the signals.
# shellcheck source=/dev/null

load_cann() {  # in a function, or CANN's scripts would take our arguments for theirs
    source /usr/local/Ascend/ascend-toolkit/set_env.sh
    source /usr/local/Ascend/nnal/atb/set_env.sh
}

load_cann
exec npu-tts "$@"
