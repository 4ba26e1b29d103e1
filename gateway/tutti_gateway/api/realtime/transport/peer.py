"""A Realtime session on a WebRTC peer connection: audio on its tracks, and events on its data channel."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable

from aiortc import (
    RTCBundlePolicy,
    RTCConfiguration,
    RTCDataChannel,
    RTCPeerConnection,
    RTCRtpSender,
    RTCSessionDescription,
    sdp,
)
from aiortc.exceptions import OperationError

from tutti.errors import DeadlineError, StalledError, TooLargeError, TuttiError, quoted
from tutti.sound import BYTES_PER_MS
from tutti_gateway.api.realtime.transport.ice import IceAgent, MediaPort, use_agent
from tutti_gateway.api.realtime.transport.sessions import OpenSession
from tutti_gateway.api.realtime.transport.tracks import ReplyTrack, read_microphone
from tutti_gateway.api.schemas.errors import invalid

_CHANNEL = "oai-events"
_OPUS = "audio/opus"
_MAX_SECTIONS = 8
# To connect, and between packets afterwards. Browsers give up on a silent peer after the same time.
_PATIENCE_SECONDS = 30
_CHECK_SECONDS = 0.5
# aiortc cannot slow a client down, so a client that gets this far ahead of its session is cut off.
_MAX_UNREAD_BYTES = 32 << 20
_MESSAGE_OVERHEAD_BYTES = 256
_MAX_JOINED_BYTES = 500 * BYTES_PER_MS
_GOODBYE_SECONDS = 1
# The end of a reply is still in the client's jitter buffer when its last packet has been sent.
_JITTER_SECONDS = 0.3

_Handler = Callable[[bytes], Awaitable[None]]


class Peer:
    """Call `answer`, then `run`, and always `close`."""

    def __init__(self, opened: OpenSession, port: MediaPort) -> None:
        self._opened = opened
        self._timeout = opened.tasks.gateway.settings.client_timeout_seconds
        self._outcome: asyncio.Future[TuttiError | None] = asyncio.get_running_loop().create_future()
        # Events and audio share a queue, since the session takes one thing at a time.
        self._inbox: asyncio.Queue[tuple[_Handler, bytes | bytearray]] = asyncio.Queue()
        # The queue's last entry, if that is audio.
        self._last_audio: bytearray | None = None
        self._unread_bytes = 0
        self._audio_error: str | None = None
        self._channel: RTCDataChannel | None = None
        self._has_channel, self._is_flushed = asyncio.Event(), asyncio.Event()
        # Without `iceServers`, aiortc would use a public STUN server. With MAX_BUNDLE it makes one transport.
        configuration = RTCConfiguration(iceServers=[], bundlePolicy=RTCBundlePolicy.MAX_BUNDLE)
        self._connection = RTCPeerConnection(configuration)
        assert opened.sender.track
        self._track = ReplyTrack(opened.sender.track)
        self._audio = self._connection.addTransceiver(self._track)
        codecs = RTCRtpSender.getCapabilities("audio").codecs
        self._audio.setCodecPreferences([x for x in codecs if x.mimeType == _OPUS])
        self._agent = IceAgent(port)
        use_agent(self._audio.sender.transport.transport, self._agent)
        self._connection.on("datachannel", self._on_channel)
        self._connection.on("connectionstatechange", self._on_state)

    async def answer(self, offer: str) -> str:
        try:
            _check_offer(sdp.SessionDescription.parse(offer))
            await self._connection.setRemoteDescription(RTCSessionDescription(offer, "offer"))
            for other in self._connection.getTransceivers()[1:]:
                other.direction = "inactive"
            answer = await self._connection.createAnswer()
        except (ValueError, OperationError) as error:
            raise _bad_offer(f"cannot be used: {quoted(str(error), 120)}") from None
        await self._connection.setLocalDescription(answer)
        return self._connection.localDescription.sdp

    async def run(self) -> TuttiError | None:
        """Returns at the end of the call, with the cause if that was not a hang-up."""
        jobs = [self._handle_input, self._listen, self._deliver, self._watch, self._end_at_drain]
        if self._audio.currentDirection not in ("sendrecv", "sendonly"):
            jobs.append(self._discard_replies)
        tasks = [asyncio.create_task(self._guard(job)) for job in jobs]
        try:
            return await self._outcome
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    def hang_up(self, cause: TuttiError | None = None) -> None:
        if not self._outcome.done():
            self._outcome.set_result(cause)

    async def close(self) -> None:
        if self._channel and self._channel.readyState == "open" and self._is_connected:
            # The channel closes only once the client has all its events. Closing the connection drops them.
            closed = asyncio.Event()
            self._channel.on("close", closed.set)
            self._channel.close()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(closed.wait(), _GOODBYE_SECONDS)
        await self._connection.close()

    @property
    def _is_connected(self) -> bool:
        return self._connection.connectionState == "connected"

    async def _guard(self, job: Callable[[], Awaitable[None]]) -> None:
        try:
            await job()
        except Exception as error:
            self.hang_up(self._opened.tasks.explained(error))

    def _on_state(self) -> None:
        if self._connection.connectionState == "closed":
            self.hang_up()
        elif self._connection.connectionState == "failed":
            self.hang_up(_lost())

    def _on_channel(self, channel: RTCDataChannel) -> None:
        """Some clients give the channel another name, so the first one serves until ours is opened."""
        if self._channel is None or (channel.label == _CHANNEL and self._channel.label != _CHANNEL):
            if self._channel:
                self._channel.remove_all_listeners()
            self._channel = channel
            channel.on("message", self._on_message)
            channel.on("bufferedamountlow", self._is_flushed.set)
            channel.on("close", self.hang_up)
            self._has_channel.set()
            self._is_flushed.set()

    def _on_message(self, message: str | bytes) -> None:
        self._last_audio = None
        self._receive(self._opened.handle, message.encode() if isinstance(message, str) else message)

    async def _listen(self) -> None:
        """Frames that wait are joined. On a busy machine, the session cannot take fifty a second."""
        if microphone := self._audio.receiver.track:
            async for pcm in read_microphone(microphone):
                if self._last_audio is not None and len(self._last_audio) < _MAX_JOINED_BYTES:
                    self._last_audio += pcm
                    self._unread_bytes += len(pcm)
                else:
                    self._last_audio = bytearray(pcm)
                    self._receive(self._hear, self._last_audio)

    async def _discard_replies(self) -> None:
        """For a client that only sends. Its replies would otherwise wait for ever to be played."""
        while True:
            await self._track.recv()

    def _receive(self, handler: _Handler, data: bytes | bytearray) -> None:
        self._unread_bytes += len(data) + _MESSAGE_OVERHEAD_BYTES
        if self._unread_bytes > _MAX_UNREAD_BYTES:
            self.hang_up(_too_fast())
        else:
            self._inbox.put_nowait((handler, data))

    async def _handle_input(self) -> None:
        while True:
            handler, data = await self._inbox.get()
            self._unread_bytes -= len(data) + _MESSAGE_OVERHEAD_BYTES
            if data is self._last_audio:
                self._last_audio = None
            await handler(bytes(data))

    async def _hear(self, pcm: bytes) -> None:
        try:
            await self._opened.session.hear(pcm)
            self._audio_error = None
        except TuttiError as error:
            # The track goes on, and the client should not be told fifty times a second.
            if error.code != self._audio_error:
                self._opened.sender.send_error(error)
            self._audio_error = error.code

    async def _deliver(self) -> None:
        if self._connection.sctp:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._has_channel.wait(), _PATIENCE_SECONDS)
        await self._opened.sender.deliver(self._write)

    async def _write(self, text: str) -> None:
        """A call without a data channel has only audio."""
        if not self._channel or self._channel.readyState != "open":
            return
        self._is_flushed.clear()
        try:
            self._channel.send(text)
            async with asyncio.timeout(self._timeout):
                await self._is_flushed.wait()
        except TimeoutError:
            raise StalledError("read none of its events", self._timeout) from None
        except ValueError:
            problem = f"An event of {len(text):,} bytes is too large for the data channel. Use a WebSocket."
            # An offer may allow so little that not even this error fits.
            if text.startswith('{"type":"error"'):
                raise TooLargeError(problem, code="event_too_large") from None
            self._opened.sender.send_error(TooLargeError(problem, code="event_too_large"))

    async def _watch(self) -> None:
        patience, alive_at = min(_PATIENCE_SECONDS, self._timeout), time.monotonic()
        while time.monotonic() - alive_at < patience:
            await asyncio.sleep(_CHECK_SECONDS)
            if self._is_connected:
                alive_at = self._agent.last_packet_at
            # aiortc goes on storing the pieces of a message after its receive window is used up.
            if self._connection.sctp and self._connection.sctp._advertised_rwnd < -_MAX_UNREAD_BYTES:
                raise _too_fast()
        raise _lost()

    async def _end_at_drain(self) -> None:
        await self._opened.until_drained()
        await asyncio.sleep(_JITTER_SECONDS)
        if self._channel:
            await self._opened.announce_shutdown()
        self.hang_up()


def _check_offer(offer: sdp.SessionDescription) -> None:
    audio = next((x for x in offer.media if x.kind == "audio"), None)
    if not audio or not any(x.mimeType.lower() == _OPUS for x in audio.rtp.codecs):
        raise _bad_offer("has no audio section with Opus. Add a microphone's track, or an audio transceiver")
    kinds = [x.kind for x in offer.media]
    if len(kinds) > _MAX_SECTIONS or len([x for x in kinds if x not in ("audio", "video")]) > 1:
        raise _bad_offer(f"may have at most {_MAX_SECTIONS} sections, and only one for data")
    if not set(kinds) <= {"audio", "video", "application"} or not (audio.port or audio.bundle_only):
        raise _bad_offer("must have an audio section that is in use, and otherwise only video and data")
    bundled = next((set(group.items) for group in offer.group if group.semantic == "BUNDLE"), set())
    in_use = [x for x in offer.media if x.port or x.bundle_only or x.kind == "application"]
    needed, known = ({x.rtp.muxId for x in sections} for sections in (in_use, offer.media))
    if (bundled or len(kinds) > 1) and not needed <= bundled <= known:
        raise _bad_offer("must have one BUNDLE group, which names its sections and no others")
    if audio.ice and audio.ice.iceLite:
        raise _bad_offer("is from an ICE Lite agent, but the client must start the checks. Use full ICE")
    if not all(x.dtls and x.dtls.fingerprints for x in in_use):
        raise _bad_offer("has no DTLS fingerprint or role. Send the offer as the peer connection made it")


def _bad_offer(problem: str) -> TuttiError:
    return invalid("sdp", f"{problem}.", "invalid_offer")


def _lost() -> TuttiError:
    return DeadlineError("The call never connected, or its client has gone.", code="call_lost")


def _too_fast() -> TuttiError:
    return TooLargeError("The client is too far ahead of its session.", code="request_too_large")
