#!/bin/sh
# Runs a command with no network but its own loopback, where the system allows that.
# MPI listens on every interface, whatever it is told, and has no authentication.
if unshare --map-root-user --net ip link set lo up 2>/dev/null; then
    exec unshare --map-root-user --net sh -c 'ip link set lo up && exec "$@"' - "$@"
fi
echo "warning: cannot make a network namespace, so MPI will listen on this machine's interfaces" >&2
exec "$@"
