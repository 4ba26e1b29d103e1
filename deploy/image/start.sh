#!/bin/bash
# A stage's entry point. Packed weights are kept with the models, if that volume is writable and local: on NFS,
# a file that another node evicts is lost to a stage that maps it. The rest of the cache stays in the container.
models=${HF_HOME:-/models}
cache=${XDG_CACHE_HOME:-$HOME/.cache}/tutti
{ df --local "$models" && mkdir -p "$models/weights" "$cache" && ln -sT "$models/weights" "$cache/weights"; } &> /dev/null
exec "$(dirname "$0")/with-cann.sh" "$@"
