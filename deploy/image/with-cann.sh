#!/bin/bash
# Runs a command. On an Ascend base image, these scripts first set the paths of CANN's libraries.
command=("$@")
set -- # Otherwise the sourced scripts would read our arguments.
for script in /usr/local/Ascend/{ascend-toolkit,nnal/atb}/set_env.sh; do
  if [ -f "$script" ]; then source "$script"; fi
done
exec "${command[@]}"
