"""The replicas of one role: DNS discovery and load balancing."""

import asyncio
import ipaddress
import logging
import socket
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor

import grpc

from tutti import rpc
from tutti.v1.stage_pb2 import StageInfo
from tutti_gateway.routing.cache_affinity import CacheKeys
from tutti_gateway.routing.replica import Replica

logger = logging.getLogger(__name__)

# Gives a name's IP addresses, or raises OSError. It may block.
Resolver = Callable[[str], Sequence[str]]

_LOOK_UP_SECONDS = 2.0
# Cache affinity is ignored for a replica whose requests exceed the idlest's by this many and by this share.
_MUCH_BUSIER = 3
_MUCH_BUSIER_SHARE = 0.5


def look_up(name: str) -> list[str]:
    """IPv4 records if there are any, since a host that has both kinds is still one replica."""
    records = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
    return [str(r[4][0]) for r in [r for r in records if r[0] == socket.AF_INET] or records]


class Pool:
    def __init__(
        self, role: str, addresses: Sequence[str], resolve: Resolver, tls: grpc.ChannelCredentials | None
    ) -> None:
        self.role = role
        self._resolve, self._tls = resolve, tls
        self._names = [address for address in addresses if not _is_numeric(address)]
        # What each configured address currently resolves to.
        self._found = {address: [] if address in self._names else [address] for address in addresses}
        self._replicas = {address: Replica(role, address, address, tls) for address in self.listed()}
        # For each configured address, what its replicas said before DNS last changed.
        self._last_infos: dict[str, list[StageInfo]] = {}
        # Its own threads, so that a slow name server delays neither audio encoding nor another role.
        self._threads = ThreadPoolExecutor(len(self._names) or 1, "look-up")

    @property
    def replicas(self) -> list[Replica]:
        """Includes those that DNS no longer lists, but that still have requests to finish."""
        return list(self._replicas.values())

    def unresolved(self) -> list[str]:
        return [name for name in self._names if not self._found[name]]

    def has_unanswered(self) -> bool:
        """Whether some address may yet turn out to serve a model that is not known."""
        return bool(self.unresolved()) or not all(replica.info.role for replica in self.replicas)

    def infos(self) -> list[StageInfo]:
        """The latest info for each model name, even if it is down now, in the order of the addresses."""
        infos: dict[str, StageInfo] = {}
        for info in (info for address in self._found for info in self._infos_at(address)):
            infos.setdefault(info.model, info)
        serving = {x.info.model: x.info for x in reversed(self.replicas) if not x.problem}
        return [serving.get(name, info) for name, info in infos.items()]

    def listed(self) -> list[str]:
        """The addresses that may get new requests."""
        return list(dict.fromkeys(address for found in self._found.values() for address in found))

    def ranked(self, keys: CacheKeys, among: Collection[Replica]) -> list[Replica]:
        """Best cache affinity first, unless much busier. Then the least busy, and round robin on a tie."""
        listed = [replica for address in self.listed() if (replica := self._replicas[address]) in among]
        least = min((replica.request_count for replica in listed if not replica.problem), default=0)
        most = least + max(_MUCH_BUSIER, least * _MUCH_BUSIER_SHARE)

        def rank(replica: Replica) -> tuple[float, ...]:
            score = replica.cache_affinity.score(keys) if replica.request_count <= most else 0
            return replica.may_be_down(), -score, replica.request_count, replica.last_opened_at

        return sorted(listed, key=rank)

    async def watch(self, looked_up: asyncio.Event) -> None:
        """Polls DNS. Sets `looked_up` after the first round."""
        while self._names:
            await asyncio.gather(*map(self._look_up, self._names))
            await self._drop_unlisted()
            looked_up.set()
            await asyncio.sleep(_LOOK_UP_SECONDS)
        looked_up.set()

    async def close(self) -> None:
        self._threads.shutdown(wait=False)
        for replica in self.replicas:
            await replica.close()

    def _infos_at(self, address: str) -> list[StageInfo]:
        """Those that serve come first, so that a rolling update to another model moves the default to it."""
        replicas = [self._replicas[found] for found in self._found[address]]
        replicas.sort(key=lambda replica: (bool(replica.problem), replica.info.model))
        infos = [replica.info for replica in replicas if replica.info.role]
        return infos or self._last_infos.get(address, [])

    async def _look_up(self, name: str) -> None:
        host, _, port = name.rpartition(":")
        try:
            hosts = await asyncio.get_running_loop().run_in_executor(self._threads, self._resolve, host)
            found = sorted({rpc.address(host, int(port)) for host in hosts})
        except (OSError, UnicodeError):
            # The name has no records, or the DNS server is down. Replicas that still serve are kept.
            found = [address for address in self._found[name] if not self._replicas[address].problem]
        if found != self._found[name]:
            logger.info("the %s's name %s stands for %s", self.role, name, ", ".join(found) or "nothing")
        self._last_infos[name] = self._infos_at(name)
        self._found[name] = found
        for address in found:
            if address not in self._replicas:
                self._replicas[address] = Replica(self.role, address, name, self._tls)

    async def _drop_unlisted(self) -> None:
        for replica in self.replicas:
            if replica.address not in self.listed() and not replica.open_requests:
                await self._replicas.pop(replica.address).close()


def _is_numeric(address: str) -> bool:
    try:
        ipaddress.ip_address(address.rpartition(":")[0].strip("[]"))
    except ValueError:
        return False
    return True
