"""The one UDP port that carries the media of all calls, and each call's ICE agent on it.

aioice's own agent binds a new port on every interface but loopback, and sends checks to whatever addresses
and mDNS names an offer lists. Ours ignores those. It learns a client's address from the client's own checks
(a peer-reflexive candidate), so it sends only to where a packet with the call's password came from.
"""

import asyncio
import contextlib
import ipaddress
import logging
import secrets
import socket
import struct
import time
from typing import Any, Self

from aioice import Candidate, Connection, stun
from aioice.candidate import candidate_foundation, candidate_priority
from aioice.ice import StunProtocol, get_host_addresses
from aiortc import RTCIceTransport

from tutti import rpc
from tutti.errors import UnavailableError
from tutti.settings import DoorSettings, port_numbers

logger = logging.getLogger(__name__)

Address = tuple[str, int]

# A client has one for each of its interfaces and relays.
_MAX_ADDRESSES = 64
_MAX_UNREAD_DATAGRAMS = 1000
_RECEIVE_BUFFER_BYTES = 4 << 20
_STUN_SECONDS = 2
# The first byte tells STUN from DTLS and RTP (RFC 7983).
_ABOVE_STUN = b"\x04"


class MediaPort(asyncio.DatagramProtocol):
    transport: asyncio.DatagramTransport

    def __init__(self, settings: DoorSettings) -> None:
        self._settings = settings
        self._by_username: dict[str, IceAgent] = {}
        self._by_address: dict[Address, IceAgent] = {}
        self._transactions: dict[bytes, stun.Transaction] = {}

    @classmethod
    async def open(cls, settings: DoorSettings) -> Self:
        port, loop = cls(settings), asyncio.get_running_loop()
        port.transport, _ = await loop.create_datagram_endpoint(lambda: port, sock=_bind(settings))
        logger.info("WebRTC calls use UDP on %s", rpc.address(*port.address))
        return port

    @property
    def address(self) -> Address:
        host, number, *_ = self.transport.get_extra_info("sockname")
        return host, number

    async def close(self) -> None:
        self.transport.close()
        await asyncio.sleep(0)  # The socket is closed in the loop's next step.

    def add(self, agent: "IceAgent") -> None:
        self._by_username[agent.local_username] = agent

    def remove(self, agent: "IceAgent") -> None:
        self._by_username.pop(agent.local_username, None)
        for address in agent.addresses:
            if self._by_address.get(address) is agent:
                del self._by_address[address]

    async def candidates(self) -> list[Candidate]:
        """Where clients are told to send, best first."""
        host, number = self.address
        found = [(x, number) for x in offered_hosts(self._settings.webrtc_address or [host])]
        for server in self._settings.webrtc_stun_server:
            found += await self._ask_for_address(server)
        return [
            Candidate(
                candidate_foundation("host", "udp", address[0]),
                1,
                "udp",
                candidate_priority(1, "host") - (rank << 8),
                *address,
                "host",
            )
            for rank, address in enumerate(dict.fromkeys(found))
        ]

    def datagram_received(self, data: bytes, addr: tuple[Any, ...]) -> None:
        address = addr[0], addr[1]
        if data[:1] < _ABOVE_STUN:
            try:
                self._read_stun(stun.parse_message(data), address)
            except (ValueError, struct.error):
                return
        if agent := self._by_address.get(address):
            agent.last_packet_at = time.monotonic()
            agent.protocol.datagram_received(data, address)

    def send_stun(self, message: stun.Message, addr: Address) -> None:
        self.transport.sendto(bytes(message), addr)

    def _read_stun(self, message: stun.Message, address: Address) -> None:
        if transaction := self._transactions.get(message.transaction_id):
            transaction.response_received(message, address)
        agent = self._by_username.get(message.attributes.get("USERNAME", "").partition(":")[0])
        has_room = agent and len(agent.addresses) < _MAX_ADDRESSES
        if agent and has_room and message.check_message_integrity(agent.local_password.encode()):
            agent.addresses.add(address)
            self._by_address[address] = agent

    async def _ask_for_address(self, server: str) -> list[Address]:
        """This port as a STUN server sees it, from beyond any NAT."""
        host, _, number = server.rpartition(":")
        request = stun.Message(stun.Method.BINDING, stun.Class.REQUEST)
        family = self.transport.get_extra_info("socket").family
        try:
            async with asyncio.timeout(_STUN_SECONDS):
                found = await asyncio.get_running_loop().getaddrinfo(host.strip("[]"), number, family=family)
                transaction = stun.Transaction(request, (str(found[0][4][0]), int(number)), self)
                self._transactions[request.transaction_id] = transaction
                response, _ = await transaction.run()
            return [response.attributes["XOR-MAPPED-ADDRESS"]]
        except (OSError, KeyError, stun.TransactionError):
            logger.warning("the STUN server %s gave no address. Check --webrtc-stun-server", server)
            return []
        finally:
            self._transactions.pop(request.transaction_id, None)


def offered_hosts(hosts: list[str] | tuple[str, ...]) -> list[str]:
    """0.0.0.0 and :: stand for the addresses of this machine's interfaces."""
    offered = []
    for host in hosts:
        if (address := ipaddress.ip_address(host)).is_unspecified:
            is_v4 = address.version == 4
            offered += get_host_addresses(is_v4, not is_v4) or ["127.0.0.1" if is_v4 else "::1"]
        else:
            offered.append(host)
    return offered


def _bind(settings: DoorSettings) -> socket.socket:
    # The same address that the HTTP server took.
    family, _, _, _, address = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_DGRAM)[0]
    media, ports = socket.socket(family, socket.SOCK_DGRAM), settings.webrtc_ports or str(settings.port)
    with contextlib.suppress(OSError):  # Some systems refuse a size above their limit.
        media.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _RECEIVE_BUFFER_BYTES)
    for number in port_numbers(ports):
        with contextlib.suppress(OSError):
            media.bind((address[0], number, *address[2:]))
            return media
    media.close()
    problem = f"The gateway cannot listen on UDP port {ports}. Start it with other --webrtc-ports."
    raise UnavailableError(problem, code="media_port_unavailable")


class IceAgent(Connection):
    def __init__(self, port: MediaPort) -> None:
        # The port tells calls apart by this name, so it must be longer than aioice's four letters.
        super().__init__(ice_controlling=False, local_username=secrets.token_hex(8))
        self.protocol = _SharedProtocol(self)
        self.addresses: set[Address] = set()
        self.last_packet_at = time.monotonic()
        self._port = port

    async def get_component_candidates(
        self, component: int, addresses: list[str], timeout: int = 5
    ) -> list[Candidate]:
        candidates = await self._port.candidates()
        self.protocol.transport, self.protocol.local_candidate = self._port.transport, candidates[0]
        self._protocols.append(self.protocol)
        self._port.add(self)
        return candidates

    async def add_remote_candidate(self, remote_candidate: Candidate | None) -> None:
        """Ignores the offer's candidates, and their end, at which aioice would give up."""

    def data_received(self, data: bytes, component: int) -> None:
        if self._queue.qsize() < _MAX_UNREAD_DATAGRAMS:
            super().data_received(data, component)

    async def close(self) -> None:
        self._port.remove(self)
        await super().close()


class _SharedProtocol(StunProtocol):
    async def close(self) -> None:
        """Leaves the socket open, for the other calls."""
        self.connection_lost(None)


def use_agent(transport: RTCIceTransport, agent: Connection) -> None:
    """Replaces the agent of a transport that has not started. aiortc has no argument for this."""
    transport._connection = transport.iceGatherer._connection = agent
    transport._recv, transport._send = agent.recv, agent.send
