#!/bin/sh
# Installs the Debian or Ubuntu packages in the arguments, from APT_MIRROR if that is set.
set -eu

if [ -n "${APT_MIRROR:-}" ]; then "$(dirname "$0")/use-apt-mirror.sh" "$APT_MIRROR" /etc/apt; fi
apt-get update
DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends "$@"
apt-get clean
rm -rf /var/lib/apt/lists/*
