#!/bin/sh
# Runs a command with four emulated GPUs, behind a stand-in for NVIDIA's driver. The first use builds it, with g++.
# EMULATED_GPU changes the settings of tests/gpu_emulator/__init__.py, as in EMULATED_GPU=devices=1,order=reverse.
set -eu
if [ $# = 0 ]; then
    echo "usage: $0 COMMAND..." >&2
    exit 2
fi
emulated_driver=$(python3 -I "$(dirname "$(realpath "$0")")/../tests/gpu_emulator/build.py")
LD_LIBRARY_PATH=$emulated_driver${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} exec "$@"
