#!/usr/bin/env bash
# loopback-only.sh COMMAND...: run it with no network but loopback, where this user may make a network namespace.
if unshare --net ip link set lo up 2>/dev/null; then
    exec unshare --net sh -c 'ip link set lo up && exec "$@"' sh "$@"
fi
exec "$@"
