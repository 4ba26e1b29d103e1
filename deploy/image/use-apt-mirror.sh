#!/bin/sh
# use-apt-mirror.sh URL FOLDER: points the Debian and Ubuntu sources in FOLDER at URL/debian, URL/ubuntu and so on.
set -eu

mirror=${1%/}
case $mirror in
  *[!A-Za-z0-9:/@._~%-]*) ;;
  http://?* | https://?*) is_url=yes ;;
esac
if [ -z "${is_url:-}" ]; then
  echo "APT_MIRROR must be a URL, such as https://mirror.example, but is '$1'." >&2
  exit 1
fi
# Mirrors' own instructions end the address with the distribution.
mirror=$(echo "$mirror" | sed -E 's#/(debian|ubuntu|ubuntu-ports)$##')

find "$2" \( -name '*.list' -o -name '*.sources' \) -exec sed -E -i \
  "s#https?://[^/ ]+/(debian|debian-security|ubuntu|ubuntu-ports)/?( |\$)#$mirror/\\1\\2#" {} +
