# What the parts share. Each sources this file, and then stands in the repository's root.
# shellcheck shell=bash
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# A test that lacks a download or a program fails, instead of being skipped.
export LMLT_ARCH_NO_SKIPS=1

# Installs those of Debian's packages that are missing.
debian_packages() {
  local package missing=() as_root=()
  for package in "$@"; do
    dpkg-query --show --showformat='${Status}' "$package" 2>/dev/null | grep -q "ok installed" ||
      missing+=("$package")
  done
  [ ${#missing[@]} -gt 0 ] || return 0
  [ "$(id -u)" = 0 ] || as_root=(sudo)
  "${as_root[@]}" apt-get update
  "${as_root[@]}" apt-get install -y --no-install-recommends "${missing[@]}"
}

# Installs a program whose package has the same name on every system.
program() {
  command -v "$1" >/dev/null && return
  case "$(uname -s)" in
    Linux) debian_packages "$1" ;;
    Darwin) brew install "$1" ;;
    *) choco install --yes --no-progress "$1" ;;
  esac
}

# A machine without the internet can keep copies of the downloads in a folder beside the clone.
test_data() {
  local copies=${LMLT_ARCH_REFERENCE:-../shared}
  if [ -d "$copies/weights" ]; then
    mkdir -p experiments/pretrained_models datasets/benchmark
    cp -Ru --no-preserve=mode "$copies"/weights/* experiments/pretrained_models
    cp -Ru --no-preserve=mode "$copies"/data/benchmark/* datasets/benchmark
  fi
  make test-data
}

program make
if [ "$(uname -s)" = Linux ]; then
  program g++ # for the fused kernel
  # OpenCV needs these.
  python3 -c 'from ctypes import CDLL; CDLL("libGL.so.1"); CDLL("libglib-2.0.so.0")' 2>/dev/null ||
    debian_packages libgl1 libglib2.0-0
fi
