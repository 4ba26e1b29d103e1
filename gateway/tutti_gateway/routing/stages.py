"""Every stage's replicas, of all models, and the polling that keeps their state up to date."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Collection

from tutti import stage_tls
from tutti.errors import SetupError
from tutti.settings import GatewaySettings
from tutti.v1.stage_pb2 import StageInfo
from tutti_gateway.routing.cache_affinity import CacheKeys
from tutti_gateway.routing.compatibility import can_replace
from tutti_gateway.routing.pool import Pool, Resolver
from tutti_gateway.routing.replica import Replica

_REFRESH_SECONDS = 1.0
# The role of the stages that each flag names, in the order of the chain.
_ROLES = {
    "thinker": "thinker",
    "talker": "talker",
    "code2wav": "code2wav",
    "diffusion": "diffusion",
    "vision": "thinker",
}


class Stages:
    def __init__(self, settings: GatewaySettings, resolve: Resolver) -> None:
        if settings.code2wav and not settings.talker:
            raise SetupError("code2wav reads a talker's frames. Give --talker HOST:PORT too.")
        if not (settings.thinker or settings.code2wav or (settings.diffusion and not settings.talker)):
            raise SetupError(
                "The gateway needs a model. Give --thinker HOST:PORT, or --talker and --code2wav, or "
                "--diffusion alone. `tutti serve` starts the stages too."
            )
        identity = stage_tls.identity(settings)
        tls = identity.for_channel() if identity else None
        # By the name of the flag that has their addresses.
        self.pools = {
            flag: Pool(role, addresses, resolve, tls)
            for flag, role in _ROLES.items()
            if (addresses := getattr(settings, flag))
        }
        self.roles = list(dict.fromkeys(pool.role for pool in self.pools.values()))

    @property
    def replicas(self) -> list[Replica]:
        return [replica for pool in self.pools.values() for replica in pool.replicas]

    @contextlib.asynccontextmanager
    async def watching(self) -> AsyncIterator[None]:
        """Polls the replicas during the block, which begins once the running ones have answered."""
        rounds = {pool: asyncio.Event() for pool in self.pools.values()}
        watchers = [asyncio.create_task(pool.watch(event)) for pool, event in rounds.items()]
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_REFRESH_SECONDS):
                    for event in rounds.values():
                        await event.wait()
            await self.refresh()
            yield
        finally:
            for watcher in watchers:
                watcher.cancel()
            for pool in rounds:
                await pool.close()

    async def refresh(self) -> None:
        """Brings states and loads up to date, but does not wait for a frozen stage."""
        if probes := [replica.probe() for replica in self.replicas]:
            await asyncio.wait(probes, timeout=_REFRESH_SECONDS)

    def replacement(
        self, info: StageInfo, keys: CacheKeys, failed: Collection[Replica], preferred: Replica
    ) -> Replica | None:
        """A serving replica that can take over from a stage with this `info`."""
        usable = [x for x in self.replicas if x not in failed and not x.problem and can_replace(info, x.info)]
        pools = (pool for pool in self.pools.values() if pool.role == info.role)
        ranked = [replica for pool in pools for replica in pool.ranked(keys, usable)]
        return preferred if preferred in ranked else next(iter(ranked), None)
