#!/usr/bin/env bash
# Runs the screens' tests on Arm's real tiles, under QEMU, on Debian. It needs qemu-user and uv.
# Further arguments go to pytest. The first run downloads about 200 MB into $ARM_ROOT, with Python
# 3.15 from Debian 14.
set -euo pipefail
cd "$(dirname "$0")/.."
root=${ARM_ROOT:-$HOME/.cache/knn_array_arm_3.15}

if [[ ! -x $root/python ]]; then
    mkdir -p "$root"/{lists/partial,debs/partial}
    : >"$root/status"
    keys=/usr/share/keyrings/debian-archive-keyring.gpg
    echo "deb [signed-by=$keys] http://deb.debian.org/debian forky main" >"$root/sources.list"
    apt=(apt-get -qq -oAPT::Architecture=arm64 -oAPT::Architectures=arm64 -oDebug::NoLocking=1
        -oDir::State::Lists="$root/lists" -oDir::State::status="$root/status"
        -oDir::Etc::SourceList="$root/sources.list" -oDir::Etc::SourceParts=/dev/null
        -oDir::Cache="$root" -oDir::Cache::Archives="$root/debs")
    "${apt[@]}" update
    "${apt[@]}" install --yes --download-only --no-install-recommends python3.15 libstdc++6 libgomp1
    for package in "$root"/debs/*.deb; do dpkg -x "$package" "$root"; done
    ln -sfn usr/lib "$root/lib"
    uv pip install --quiet --target "$root/site" --python-version 3.15 \
        --python-platform aarch64-manylinux_2_28 -r pyproject.toml hypothesis pytest pytest-xdist
    # Kernels are compiled by a second Python, which is started by this name.
    cat >"$root/python" <<END
#!/bin/sh
exec qemu-aarch64 -cpu neoverse-n1 -L "$root" -0 "$root/python" "$root/usr/bin/python3.15" "\$@"
END
    chmod +x "$root/python"
fi

export PYTHONHOME=$root/usr PYTHONPATH=$root/site KNN_ARRAY_BACKENDS=numpy
"$root/python" -c 'from knn_array.screens.integer.kernels.layout import runnable_tiles
assert runnable_tiles("dot") == ["arm_dot"], "the tiles for Arm were not chosen"'
"$root/python" -m pytest tests/test_screens.py -m "" "$@" \
    -k "arm or (planned and byte) or (skipping and not words) or projection"
