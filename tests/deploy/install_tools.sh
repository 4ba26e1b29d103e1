#!/usr/bin/env bash
# install_tools.sh FOLDER [cluster]: puts the programs that `make test-deploy` needs into FOLDER/bin, but for
# those that are on the PATH. With `cluster`, also Kubernetes' control plane, which only slow tests need.
set -euo pipefail
mkdir -p "$1/bin"
cd "$1"
PATH="$PWD/bin:$PATH"

lacks() { for program; do command -v "$program" > /dev/null || return 0; done; return 1; }
give_up() { echo "$1" >&2; exit 1; }

# from_conda FOLDER "PACKAGES" PROGRAM...
from_conda() {
  local folder=$1 packages=$2
  shift 2
  lacks "$@" || return 0
  if lacks micromamba; then give_up "Install $*, or micromamba, which can fetch them from conda-forge."; fi
  rm -rf "$folder"
  micromamba create --quiet --yes --prefix "$PWD/$folder" --override-channels --channel conda-forge $packages
  for program; do ln -sf "../$folder/bin/$program" bin/; done
}

from_conda conda "docker-compose kubernetes-client kubernetes-helm>=4 grpcurl" docker-compose kubectl helm grpcurl
if [ "${2:-}" = cluster ]; then
  from_conda cluster "kubernetes-server etcd" etcd kube-{apiserver,controller-manager,scheduler}
fi

# conda-forge's Prometheus has no promtool. Debian's is only unpacked, since installing it starts a service.
if lacks prometheus promtool; then
  apt-get download prometheus || { apt-get update && apt-get download prometheus; } || true
  if compgen -G 'prometheus_*.deb' > /dev/null; then
    dpkg --extract prometheus_*.deb debian
    rm prometheus_*.deb
    ln -sf ../debian/usr/bin/{prometheus,promtool} bin/
  fi
  if lacks prometheus promtool; then give_up "Install prometheus and promtool: apt could not fetch both."; fi
fi
