"""The chat prompts that make an omni model do TTS and ASR."""

from typing import TYPE_CHECKING

from tutti.errors import InvalidRequestError
from tutti.v1.prompt_pb2 import Message, Part, Prompt, Recording
from tutti.v1.stage_pb2 import FINISH_REASON_LENGTH, Sampling, StageDone
from tutti.v1.thinker_pb2 import ThinkStart

if TYPE_CHECKING:
    from tutti_thinker.prompt.tokenizer import ChatTokenizer

# Far above the fastest speech. It only ends a transcript that is stuck in a repetition loop.
_TRANSCRIPT_TOKENS_PER_SECOND = 20


def read_aloud(start: ThinkStart, tokenizer: "ChatTokenizer", model_end_ids: set[int]) -> None:
    """Makes `start.say` the forced answer to a question that asks for just that."""
    if start.HasField("prompt") or start.resume_token_ids:
        raise InvalidRequestError("`say` takes the place of a prompt. Send one or the other.", param="say")
    start.prompt.messages.add(role="user", parts=[Part(text=f"Read this aloud, word for word:\n{start.say}")])
    end = min(tokenizer.end_ids or model_end_ids)
    start.resume_token_ids.extend([*tokenizer.encode_text(start.say), end])


def transcribe(recording: Recording) -> ThinkStart:
    if recording.word_timestamps and not recording.timestamps:
        raise InvalidRequestError(
            "This model gives no word timestamps. Ask for the format json or text, without them.",
            param="timestamp_granularities",
            code="unsupported_parameter",
        )
    if recording.timestamps:
        raise InvalidRequestError(
            "This model gives no timestamps. Ask for the format json or text.",
            param="response_format",
            code="unsupported_parameter",
        )
    role, request = "speech recognition", "Transcribe the audio into text."
    if recording.translate:
        role, request = "speech translation", "Translate the speech in the audio into English text."
    if recording.language:
        request += f" Its language is {recording.language}."
    if recording.prompt:
        request += f" It follows on from this: {recording.prompt}"
    messages = [
        Message(role="system", parts=[Part(text=f"You are a {role} model.")]),
        Message(role="user", parts=[Part(media=recording.media), Part(text=request)]),
    ]
    sampling = Sampling(temperature=recording.temperature, seed=recording.seed)
    return ThinkStart(prompt=Prompt(messages=messages), sampling=sampling)


def max_transcript_tokens(seconds: float) -> int:
    return round((seconds + 2) * _TRANSCRIPT_TOKENS_PER_SECOND)


def check_transcript(done: StageDone, seconds: float) -> None:
    """Fails if the context cut the transcript. The API has no finish reason to tell the client that."""
    if done.finish_reason == FINISH_REASON_LENGTH and done.tokens < max_transcript_tokens(seconds):
        raise InvalidRequestError(
            f"The recording of {seconds:.0f} s and its transcript do not fit the model's context together. "
            "Send it in parts.",
            param="file",
            code="context_length_exceeded",
        )
