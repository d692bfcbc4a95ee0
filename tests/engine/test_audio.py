import resource

import numpy as np
import pytest
import soundfile

from npu_tts import EncodedClip, InputError, Request, Speech
from npu_tts.engine.audio import decode_clip, read_clip, wav_writer
from npu_tts.engine.synthesizer import prepare
from npu_tts.models.voxcpm.frontend import VoxFrontend
from tests.support import read_wav, write_clip


@pytest.fixture(scope="module")
def frontend(checkpoint):
    return VoxFrontend(checkpoint("voxcpm2"))


@pytest.mark.parametrize("suffix", ["wav", "flac", "mp3", "ogg"])
@pytest.mark.parametrize(("rate", "channels"), [(8000, 1), (44100, 2)])
def test_each_format_at_any_rate_gives_the_same_length_of_clip(frontend, tmp_path, suffix, rate, channels):
    path = write_clip(tmp_path / f"a.{suffix}", 1.0, rate, channels)
    clip = read_clip(path)
    assert clip.rate == rate
    assert 0.1 < clip.samples.std() < 0.2
    prompt = prepare(frontend, Request("Hi", ref_audio=path))
    assert len(prompt.patches) == 7, "a second, in patches of 160 ms"


@pytest.mark.parametrize("name", ["a.mp3", "a.raw", "录音 1", "caf\udce9.WAV"])
def test_the_content_decides_and_not_the_name(tmp_path, name):
    want = read_wav(write_clip(tmp_path / "a.wav"))
    assert np.array_equal(read_clip((tmp_path / "a.wav").rename(tmp_path / name)).samples, want)


@pytest.mark.parametrize("suffix", ["wav", "flac", "mp3", "ogg", "aiff", "au"])
def test_a_cut_download_is_refused(tmp_path, suffix):
    path = write_clip(tmp_path / f"a.{suffix}", 4)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(InputError, match=r"is cut short: |flac decoder"):
        read_clip(path)


def test_a_wav_that_was_written_to_a_pipe_is_not_cut(tmp_path):
    data = write_clip(tmp_path / "a.wav").read_bytes()
    (tmp_path / "b.wav").write_bytes(data[:4] + b"\xff" * 4 + data[8:40] + b"\xff" * 4 + data[44:])
    assert np.array_equal(read_clip(tmp_path / "b.wav").samples, read_wav(tmp_path / "a.wav"))


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "LFS pointer"),
        (lambda path: path.write_text("<html>Not found</html>"), "cannot be read as WAV"),
        (lambda path: path.touch(), "cannot be read as WAV"),
        (lambda path: soundfile.write(path, np.zeros(8000), 8000), "only silence"),
    ],
)
def test_what_is_no_clip_is_refused(tmp_path, write, message):
    write(tmp_path / "a.wav")
    with pytest.raises(InputError, match=message):
        read_clip(tmp_path / "a.wav")


RANDOM = np.random.default_rng(0)
VOICE = 0.3 * np.sin(np.arange(16000) / 7) * np.sin(np.arange(16000) / 900)
LAST_BIT = RANDOM.integers(-1, 2, 16000)


@pytest.mark.parametrize(
    ("samples", "subtype", "message"),
    [
        (0 * VOICE, "PCM_16", "only silence"),
        (LAST_BIT / 32768, "PCM_16", "only silence"),
        (LAST_BIT / 128, "PCM_U8", "only silence"),
        (0.2 + LAST_BIT / 32768, "PCM_16", "only silence"),
        (0.9 * (np.arange(16000) == 5000), "PCM_16", "only silence"),
        (np.stack([LAST_BIT, -LAST_BIT], 1) / 32768, "PCM_16", "only silence"),
        (np.stack([VOICE, -VOICE], 1), "PCM_16", "cancel each other"),
        (np.stack([VOICE, -0.95 * VOICE], 1), "PCM_16", "cancel each other"),
        (11196 * VOICE / np.abs(VOICE).max(), "FLOAT", "peaks at 11,196"),
        (np.append(VOICE, np.nan), "FLOAT", "NaN"),
        (VOICE[:100], "PCM_16", "lasts 0.01 s"),
        (VOICE[:0], "PCM_16", "lasts 0.00 s"),
        (np.tile(VOICE.astype("f2"), 300), "PCM_16", "lasts 600.00 s. Give 0.25 to 60 s"),
    ],
)
def test_a_file_an_upload_and_an_array_meet_the_same_checks(frontend, tmp_path, samples, subtype, message):
    soundfile.write(path := tmp_path / "a.wav", samples.astype("f4"), 8000, subtype)
    with pytest.raises(InputError, match=f"^ref_audio .*{message}"):
        decode_clip(path.read_bytes(), "ref_audio")
    for clip in (path, (samples, 8000)):
        with pytest.raises(InputError, match=message):
            prepare(frontend, Request("Hi", ref_audio=clip))


@pytest.mark.parametrize(
    "samples",
    [VOICE / 100, VOICE * 4, np.stack([VOICE, 0 * VOICE], 1), np.pad(VOICE[:2400], 99_000), np.tile(VOICE, 30)],
    ids=["quiet", "past full scale", "one live channel", "mostly pause", "a minute"],
)
def test_an_odd_clip_that_holds_a_voice_is_taken_as_it_is(tmp_path, samples):
    soundfile.write(tmp_path / "a.wav", samples, 8000, "FLOAT")
    assert np.allclose(read_clip(tmp_path / "a.wav").samples, samples.reshape(len(samples), -1).mean(1), atol=1e-7)


def speech(rate=24000):
    return Speech(np.tile(VOICE, 9).astype("f4"), rate, 1, 0, "stop", np.zeros(1))


@pytest.mark.parametrize(
    ("name", "start", "error"),
    [
        ("a.wav", b"RIFF", 2e-5),
        ("a", b"RIFF", 2e-5),
        ("a.flac", b"fLaC", 2e-5),
        ("a.MP3", b"\xff", 0.01),
        ("a.ogg", b"OggS", 0.01),
    ],
)
@pytest.mark.parametrize("rate", [16000, 22050, 48000])
def test_the_suffix_chooses_the_format(tmp_path, name, start, error, rate):
    speech(rate).save(tmp_path / name)
    assert (tmp_path / name).read_bytes().startswith(start)
    clip = read_clip(tmp_path / name)
    assert clip.rate == rate
    assert (clip.samples - speech().audio).std() < error


@pytest.mark.parametrize("name", ["a.m4a", "a.opus", "a.AIFF", "a.pcm", "a.webm"])
def test_another_audio_suffix_is_refused(tmp_path, name):
    with pytest.raises(InputError, match=r"does not write .* \.wav, \.flac, \.mp3, \.ogg"):
        speech().save(tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_a_rate_that_mp3_lacks_is_refused(tmp_path):
    with pytest.raises(InputError, match="MP3 at 20000 Hz"):
        speech(20000).save(tmp_path / "a.mp3")


def write_wav(path):
    with wav_writer(path, 8000) as write:
        write(np.zeros(99_000))


@pytest.mark.parametrize("save", [write_wav, EncodedClip({"speaker": np.zeros(99_000)}).save])
def test_a_write_that_runs_out_of_room_leaves_the_old_file(tmp_path, save):
    (tmp_path / "a").write_text("old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            save(tmp_path / "a")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
