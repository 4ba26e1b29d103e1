#!/bin/sh
# The first layer of every image: the Debian or Ubuntu packages in the arguments, a user and a virtualenv.
set -eu

if [ $# -gt 0 ]; then "$(dirname "$0")/install-packages.sh" "$@"; fi

# Id 1000 usually owns Ascend's device nodes, and the folders of the first user on a desktop.
groupadd --non-unique --gid 1000 tutti
useradd --non-unique --uid 1000 --gid 1000 --create-home tutti
# A new volume gets the owner of the folder that it is mounted on.
install --directory --owner 1000 --group 1000 /models

python3 -m venv /opt/tutti/.venv
/opt/tutti/.venv/bin/pip install 'pip>=25.1' # The first version that installs dependency groups.
