"""All stages' replicas: their health, and the choice of a compatible chain for each request."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Collection, Sequence

from tutti import stage_tls
from tutti.errors import InvalidRequestError, SetupError, UnavailableError
from tutti.settings import GatewaySettings
from tutti.v1.gateway_pb2 import StageStatus
from tutti.v1.stage_pb2 import StageInfo
from tutti_gateway.routing.cache_affinity import CacheKeys
from tutti_gateway.routing.compatibility import can_replace, incompatibility
from tutti_gateway.routing.pool import Pool, Resolver
from tutti_gateway.routing.replica import Replica

_REFRESH_SECONDS = 1.0
_NO_KEYS = CacheKeys()
_TRY_AGAIN = "Try again once /health shows that it serves."


class Stages:
    def __init__(self, settings: GatewaySettings, resolve: Resolver) -> None:
        if not settings.thinker and (settings.talker or not settings.diffusion):
            raise SetupError("The gateway needs a thinker. Give --thinker HOST:PORT, or --diffusion alone.")
        if settings.code2wav and not settings.talker:
            raise SetupError("code2wav reads a talker's frames. Give --talker HOST:PORT too.")
        addresses = {role: getattr(settings, role) for role in ("thinker", "talker", "code2wav", "diffusion")}
        # The configured roles, in the order of the chain.
        self.roles = [role for role in addresses if addresses[role]]
        # With a thinker, diffusion is optional: the server is healthy without it.
        self.required = [role for role in self.roles if role != "diffusion"] or self.roles
        identity = stage_tls.identity(settings)
        tls = identity.for_channel() if identity else None
        self._pools = {role: Pool(role, addresses[role], resolve, tls) for role in self.roles}

    @property
    def replicas(self) -> list[Replica]:
        return [replica for pool in self._pools.values() for replica in pool.replicas]

    @contextlib.asynccontextmanager
    async def watching(self) -> AsyncIterator[None]:
        """Polls the replicas during the block, which begins once the running ones have answered."""
        rounds = {pool: asyncio.Event() for pool in self._pools.values()}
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

    def known(self, role: str) -> StageInfo:
        """The latest info from a stage of this role, even if it is down now."""
        return self._pools[role].known() if role in self._pools else StageInfo()

    def choose(
        self, roles: Sequence[str], keys: CacheKeys = _NO_KEYS, sender: Replica | None = None
    ) -> list[Replica]:
        """For each role, the best replica that serves and is compatible with the one before."""
        if not roles:
            return []
        if roles[0] not in self.roles:
            raise InvalidRequestError(
                f"This server has no {roles[0]} stage. Serve a model that has one.",
                code="unsupported_modality",
            )
        pool = self._pools[roles[0]]
        problems, at_fault = [_no_address(pool.role, name) for name in pool.unresolved()], pool.role
        for replica in pool.ranked(keys):
            problem = _problem_after(sender, replica)
            if not problem:
                try:
                    return [replica, *self.choose(roles[1:], keys, replica)]
                except UnavailableError as error:
                    problem, at_fault = error.message, error.stage or at_fault
            problems.append(problem)
        raise UnavailableError(" ".join(dict.fromkeys(problems)), code="stage_unavailable", stage=at_fault)

    def replacement(
        self, info: StageInfo, keys: CacheKeys, failed: Collection[Replica], preferred: Replica
    ) -> Replica | None:
        """A serving replica that can take over from a stage with this `info`."""
        ranked = sorted(self._pools[info.role].ranked(keys), key=lambda replica: replica is not preferred)
        usable = (replica for replica in ranked if replica not in failed and not replica.problem)
        return next((replica for replica in usable if can_replace(info, replica.info)), None)

    def problem(self, roles: Sequence[str]) -> str:
        """Why a request that needs these roles cannot be served now, or ""."""
        try:
            self.choose(roles)
        except UnavailableError as error:
            return error.message
        return ""

    def statuses(self) -> list[StageStatus]:
        statuses = []
        for role, pool in self._pools.items():
            statuses += [self._status(replica) for replica in pool.replicas]
            statuses += [
                StageStatus(role=role, address=name, problem=_no_address(role, name))
                for name in pool.unresolved()
            ]
        return statuses

    def _status(self, replica: Replica) -> StageStatus:
        index = self.roles.index(replica.role)
        senders = [r for r in self._pools[self.roles[index - 1]].replicas if not r.problem] if index else []
        problems = [_problem_after(sender, replica) for sender in senders] or [_problem_after(None, replica)]
        return StageStatus(
            role=replica.role,
            address=replica.address,
            serving=not all(problems),
            problem=problems[0] if all(problems) else "",
            info=replica.info if replica.info.role else None,
            load=replica.load,
        )


def _no_address(role: str, name: str) -> str:
    return f"The {role} at {name} is down: its name has no address yet. {_TRY_AGAIN}"


def _problem_after(sender: Replica | None, replica: Replica) -> str:
    if replica.problem:
        return f"The {replica} {replica.problem}. {_TRY_AGAIN}"
    if sender and (reason := incompatibility(sender.info, replica.info)):
        return (
            f"The {replica} ({replica.info.model}) does not fit the {sender} ({sender.info.model}): "
            f"{reason}. Start both with the same --model and --voice."
        )
    return ""
