#!/bin/bash
# install-engine.sh ENGINE DEVICE: adds vLLM to a thinker's image, if that is its engine.
set -eu

case ${1,,} in
  native) exit 0 ;;
  vllm) ;;
  *) echo "ENGINE must be native or vllm, but is '$1'." >&2; exit 1 ;;
esac

# vLLM compiles C++ when it starts. For some chips, vllm-ascend is itself compiled, against CANN.
packages=(g++)
if [[ $2 == ascend* ]]; then packages+=(clang git libnuma-dev); fi
here=$(dirname "$0")
"$here/install-packages.sh" "${packages[@]}"
"$here/with-cann.sh" make install-vllm "DEVICE=$2"
