#!/usr/bin/env bash
# Unpacks qemu and a Python for 64-bit Arm with torch into a folder: `set_up.sh FOLDER PIP`. It installs nothing.
# It needs Debian 12 on x86-64, whose Python is 3.11.
set -euo pipefail
mkdir -p "$1"
cd "$1"

unpack() {  # an architecture, and apt-get's arguments
    local state="$PWD/apt-$1"
    mkdir -p "$state/lists/partial" "$state/archives/partial"
    : > "$state/status"
    local apt=(apt-get -qq -o "APT::Architecture=$1" -o "APT::Architectures=$1" -o APT::Sandbox::User="$(id -un)")
    apt+=(-o "Dir::State::Lists=$state/lists" -o "Dir::State::status=$state/status" -o "Dir::Cache=$state")
    "${apt[@]}" update
    "${apt[@]}" install --download-only --no-install-recommends "${@:2}"
    for package in "$state"/archives/*.deb; do
        dpkg --extract "$package" "$1"
    done
    rm -rf "$state"
}

unpack amd64 qemu-user-static
unpack arm64 python3.11 libstdc++6 libgomp1
# Later releases of torch for Arm need CUDA's libraries. The kernels use only its tensors and its OpenMP.
"$2" install --quiet --upgrade --target packages --no-deps --only-binary :all: --python-version 3.11 \
    --platform manylinux_2_28_aarch64 --platform manylinux_2_27_aarch64 --platform manylinux2014_aarch64 \
    torch==2.9.1 llvmlite numpy
