"""vLLM-Omni's WebSocket protocol on our pipeline.

Upstream's handler reads no message while it speaks, and makes each sentence in a new voice. This one can be
interrupted, and it speaks an utterance as `Synthesizer.stream` does.
"""

import asyncio
from collections import deque
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

from fastapi import WebSocket, WebSocketDisconnect
from pydantic import ValidationError
from vllm_omni.entrypoints.openai.serving_speech_stream import OmniStreamingSpeechHandler

from npu_tts.engine.dictionary import Dictionary, open_dictionary
from npu_tts.engine.live import Piece, PieceCutter, Utterance
from npu_tts.errors import InputError
from npu_tts.models import Request
from npu_tts.models.output import RAW
from npu_tts.serving import fields, logger
from npu_tts.serving.protocol import SessionConfig, SpeechRequest, settings_of

MAX_WAITING = 100_000  # characters that a client has sent and that are not spoken yet
_CHARACTERS_AT_ONCE = 500  # are cut before other connections get their turn


@dataclass(eq=False)
class _Turn:
    """One utterance: from its first text to `input.done` or `input.cancel`."""

    index: int
    config: SessionConfig
    dictionary: Dictionary
    cutter: PieceCutter | None  # None if the text is spoken whole
    utterance: Utterance = field(default_factory=Utterance)
    pieces: deque[str] = field(default_factory=deque)  # that wait to be spoken
    text: str = ""  # so far, if it is spoken whole
    waiting: int = 1  # characters
    written: bool = False
    sentences: int = 0  # that have had their `audio.start`
    seconds: float = 0.0  # of the finished ones
    sent: int | None = None  # bytes of the sentence that is under way

    def add(self, pieces: list[Piece]) -> None:
        self.pieces += (piece.text for piece in pieces if piece.text)
        self.waiting -= sum(len(piece.closing) for piece in pieces)


class Handler(OmniStreamingSpeechHandler):
    async def handle_session(self, websocket: WebSocket) -> None:
        await websocket.accept()
        try:
            await _Session(self, websocket).run()
            await websocket.close()
        except WebSocketDisconnect:
            logger.info("A WebSocket's client has disconnected.")
        except Exception as error:
            logger.exception("A WebSocket session has failed.")
            await self._send_error(websocket, f"Internal error: {error}")


class _Session:
    def __init__(self, handler: Handler, socket: WebSocket) -> None:
        self._handler, self._socket, self._speech = handler, socket, handler._speech_service
        self._config: SessionConfig | None = None
        self._dictionary = Dictionary()
        self._turns: deque[_Turn] = deque()  # that have not had their `session.done`
        self._begun = 0
        self._speaker: asyncio.Task[None] | None = None
        self._sending = asyncio.Lock()  # the speaker is never cancelled in the middle of a message

    async def run(self) -> None:
        """Reads messages while the speaker works. The idle timeout counts only while nothing is being spoken."""
        reader = asyncio.create_task(self._socket.receive_text())
        try:
            while True:
                if not self._speaker and self._has_work():
                    self._speaker = asyncio.create_task(self._speak())
                idle = self._handler._idle_timeout if self._config else self._handler._config_timeout
                tasks, timeout = filter(None, (reader, self._speaker)), None if self._speaker else idle
                done, _ = await asyncio.wait([*tasks], timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
                if not done:
                    late = "Idle timeout: no message received" if self._config else "Timeout waiting for session.config"
                    return await self._error(late)
                if self._speaker in done:
                    speaker, self._speaker = self._speaker, None
                    await speaker
                if reader in done:
                    if not await self._handle(await self._handler._parse_message(self._socket, reader.result())):
                        return
                    reader = asyncio.create_task(self._socket.receive_text())
        finally:
            await _stop(reader, self._speaker)

    async def _handle(self, message: dict[str, Any] | None) -> bool:
        """False ends the session."""
        kind = message and message.get("type")
        try:
            if message is None:
                pass  # the client has been told what was wrong with it
            elif kind == "session.config":
                await self._configure(message)
            elif not self._config:
                raise InputError(f"Expected session.config, got: {kind!s:.100}")
            elif kind == "input.text":
                return await self._write(message.get("text", ""))
            elif kind == "input.done":
                self._finish(self._open_turn())
            elif kind == "input.cancel":
                await self._cancel()
            elif kind == "session.close":
                await (self._speaker or asyncio.sleep(0))
                await self._speak()
                return False
            else:
                raise InputError(f"Unknown message type: {kind!s:.100}")
        except InputError as error:
            await self._error(str(error))
        return self._config is not None

    async def _configure(self, message: dict[str, Any]) -> None:
        if self._turns and not self._turns[-1].written:
            raise InputError(
                "session.config cannot be applied while an utterance is in progress; send input.done first"
            )
        adapter = self._speech._get_tts_adapter()
        try:
            fields.check_body(message, [*SessionConfig.model_fields, "type"], adapter.request_options)
            config = SessionConfig(**message)
            Request("Hi.", **settings_of(config))
            if config.stream_audio and config.response_format not in RAW:
                raise InputError(f"stream_audio needs a response_format with no header: {', '.join(RAW)}.")
            if config.word_timestamps:
                raise InputError("word_timestamps needs the stock stages, with --forced-aligner.")
            dictionary = adapter.dictionary | await asyncio.to_thread(open_dictionary, config.dictionary)
        except (InputError, ValidationError) as error:
            raise InputError(f"Invalid session config: {error}") from None
        if config.model and (refusal := await self._speech._check_model(SpeechRequest(input="", model=config.model))):
            raise InputError(str(refusal))
        if getattr(config, "text_input_mode", None) == "commitment":  # vLLM-Omni 0.32's word for speaking early
            config.split_granularity = "clause"
        self._config, self._dictionary = config, dictionary

    def _open_turn(self) -> _Turn:
        assert self._config
        if not self._turns or self._turns[-1].written:
            by = self._config.split_granularity
            cutter = None if by == "none" else PieceCutter(self._dictionary, clauses=by == "clause")
            self._turns.append(_Turn(self._begun, self._config, self._dictionary, cutter))
            self._begun += 1
        return self._turns[-1]

    async def _write(self, text: Any) -> bool:
        if not isinstance(text, str):
            raise InputError("input.text requires a string value")
        if len(text) + sum(turn.waiting for turn in self._turns) > MAX_WAITING:
            await self._error(f"More than {MAX_WAITING:,} characters are waiting to be spoken. Send text more slowly.")
            return False
        for start in range(0, len(text), _CHARACTERS_AT_ONCE):
            turn, part = self._open_turn(), text[start : start + _CHARACTERS_AT_ONCE]
            turn.waiting += len(part)
            if turn.cutter:
                turn.add([*turn.cutter.feed(part)])
            else:
                turn.text += part
            await asyncio.sleep(0)
        return True

    def _finish(self, turn: _Turn) -> None:
        turn.add([*turn.cutter.finish()] if turn.cutter else [Piece(turn.text.strip(), True)])
        turn.written = True

    async def _cancel(self) -> None:
        """Ends every utterance that has begun. No audio of theirs follows `input.cancelled`."""
        async with self._sending:
            await _stop(self._speaker)
        self._speaker = None
        while self._turns:
            if self._turns[0].sent is not None:
                await self._end_sentence(self._turns[0], "cancelled")
            await self._end_turn(cancelled=True)
        await self._socket.send_json({"type": "input.cancelled"})

    def _has_work(self) -> bool:
        return bool(self._turns and (self._turns[0].pieces or self._turns[0].written))

    async def _speak(self) -> None:
        while self._has_work():
            if (turn := self._turns[0]).pieces:
                turn.waiting -= len(turn.pieces[0])
                await self._speak_piece(turn, turn.pieces.popleft())
            else:
                await self._end_turn()

    async def _speak_piece(self, turn: _Turn, text: str) -> None:
        config, speech, number = turn.config, self._speech, turn.sentences
        shared = {name: value for name, value in config if name in SpeechRequest.model_fields and name != "dictionary"}
        request = SpeechRequest(**shared, input=text, stream=config.stream_audio)
        request._dictionary, request._utterance = turn.dictionary, turn.utterance if turn.cutter else None
        try:
            if config.stream_audio:
                request_id, results, parameters = await speech._prepare_speech_generation(request)
                chunks = speech._generate_audio_chunks(
                    results, request_id, config.response_format, tts_params=parameters
                )
                async with aclosing(chunks):
                    async for chunk in chunks:
                        await self._send_audio(turn, request, chunk)
            else:
                await self._send_audio(turn, request, (await speech._generate_audio_bytes(request))[0])
        except WebSocketDisconnect:
            raise
        except Exception as error:
            logger.error("Utterance %d, sentence %d has failed: %s", turn.index, number, error)
            await self._send_audio(turn, request, b"")
            message = f"Generation failed for utterance {turn.index}, sentence {number}: {error}"
            await self._error(message, partial_audio=bool(turn.sent))
            return await self._end_sentence(turn, "error", request._delivery.seconds if request._delivery else 0)
        delivery = request._delivery
        assert delivery
        turn.utterance.spoken(delivery.sequence, delivery.voice)
        await self._end_sentence(turn, "length" if delivery.capped else "stop", delivery.seconds)

    async def _send_audio(self, turn: _Turn, request: SpeechRequest, audio: bytes) -> None:
        """`audio.start` waits for the first audio, which gives the sample rate."""
        async with self._sending:
            if turn.sent is None:
                turn.sent, turn.sentences = 0, turn.sentences + 1
                text = request.input.strip().encode(errors="replace").decode()
                rate = request._delivery and request._delivery.sample_rate
                details = {"sentence_text": text, "format": request.response_format, "sample_rate": rate, "channels": 1}
                await self._socket.send_json(_event("audio.start", turn) | details)
            if audio:
                turn.sent += len(audio)
                await self._socket.send_bytes(audio)

    async def _end_sentence(self, turn: _Turn, reason: str, seconds: float | None = None) -> None:
        async with self._sending:
            details: dict[str, Any] = {"total_bytes": turn.sent, "error": reason == "error", "finish_reason": reason}
            details |= {} if seconds is None else {"start": turn.seconds, "end": turn.seconds + seconds}
            turn.sent, turn.seconds = None, turn.seconds + (seconds or 0)
            await self._socket.send_json(_event("audio.done", turn) | details)

    async def _end_turn(self, cancelled: bool = False) -> None:
        async with self._sending:
            turn = self._turns.popleft()
            details = {"utterance_index": turn.index, "total_sentences": turn.sentences, "cancelled": cancelled}
            await self._socket.send_json({"type": "session.done"} | details)

    async def _error(self, message: str, partial_audio: bool = False) -> None:
        await self._handler._send_error(self._socket, message, **{"partial_audio": True} if partial_audio else {})


def _event(kind: str, turn: _Turn) -> dict[str, Any]:
    return {"type": kind, "utterance_index": turn.index, "sentence_index": turn.sentences - 1}


async def _stop(*tasks: "asyncio.Task[Any] | None") -> None:
    """Cancelling the speaker closes the engine's generator, which frees the request's slot."""
    running = [task for task in tasks if task]
    for task in running:
        task.cancel()
    await asyncio.gather(*running, return_exceptions=True)
