#!/bin/bash
# A stage's entry point. Packed weights are kept with the models, if that volume is writable. The rest of
# the cache, such as the compiled kernels, stays in the container.
cache=${XDG_CACHE_HOME:-$HOME/.cache}/tutti
{ mkdir -p /models/weights "$cache" && ln -sT /models/weights "$cache/weights"; } 2> /dev/null
exec "$(dirname "$0")/with-cann.sh" "$@"
