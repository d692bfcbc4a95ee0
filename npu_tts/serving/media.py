"""Applies the checks of `speak` to a client's clip, whether it comes inline, by URL or as an upload."""

import asyncio
import io
from pathlib import Path
from typing import Any

import soundfile
from vllm import envs
from vllm.connections import global_http_connection
from vllm.multimodal.media import AudioMediaIO, MediaConnector

from npu_tts.engine.audio import decode_clip
from npu_tts.errors import InputError
from npu_tts.models.clips import Clip, checked
from npu_tts.serving import addresses

_NAME = "The reference audio"
_MAX_UPLOAD_BYTES = 10 << 20  # upstream's limit, which it reports itself


class _ClipReader(AudioMediaIO):
    def load_bytes(self, data: bytes) -> Clip:
        try:
            soundfile.info(io.BytesIO(data))
        except soundfile.LibsndfileError:  # vLLM reads more formats than we do, such as AAC and WebM
            samples, rate = super().load_bytes(data)
            return checked(Clip(samples, int(rate)), _NAME)
        return decode_clip(data, _NAME)

    def load_file(self, filepath: Path) -> Clip:
        if filepath.stat().st_size > envs.VLLM_MAX_AUDIO_CLIP_FILESIZE_MB << 20:
            raise InputError(f"{_NAME} is larger than {envs.VLLM_MAX_AUDIO_CLIP_FILESIZE_MB} MiB.")
        return self.load_bytes(filepath.read_bytes())


class _Connector(MediaConnector):
    async def fetch_audio_async(self, audio_url: str) -> Clip:
        try:
            return await self.load_from_url_async(audio_url, _ClipReader(), fetch_timeout=envs.VLLM_AUDIO_FETCH_TIMEOUT)
        except InputError:
            raise
        except Exception as error:  # each scheme and decoder has its own errors, and most would be answered with 500
            if isinstance(error.__cause__, addresses.Refused):  # vLLM 0.28 replaces its message by "Invalid URL"
                raise error.__cause__ from None
            raise InputError(f"{_NAME} cannot be read: {str(error) or type(error).__name__}") from error


async def install(speech: Any) -> None:
    config = speech.model_config
    domains = config.allowed_media_domains
    global_http_connection._async_client = addresses.session(domains or ())  # for the URLs of every route
    speech._media_connector = _Connector(
        allowed_local_media_path=config.allowed_local_media_path, allowed_media_domains=domains
    )
    stock = speech.upload_voice

    async def upload_voice(sample: Any, *args: Any, **kwargs: Any) -> Any:
        """Check the clip first. Upstream deletes the old voice of that name before it reads the new clip."""
        data = await sample.read(_MAX_UPLOAD_BYTES + 1)
        if len(data) <= _MAX_UPLOAD_BYTES:
            speech._finalize_fetched_ref_audio(*await asyncio.to_thread(decode_clip, data, "The uploaded audio"))
        await sample.seek(0)
        return await stock(sample, *args, **kwargs)

    speech.upload_voice = upload_voice
