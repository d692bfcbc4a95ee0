"""The errors that npu-tts raises on purpose. Each message names the cause and the way out."""


class NpuTtsError(Exception):
    """A failure that needs no traceback. The command line exits with 1."""


class InputError(NpuTtsError, ValueError):
    """A request, file or setting that cannot be used. The command line exits with 2, the server answers 400."""


class SynthesisError(NpuTtsError, RuntimeError):
    """A valid request that did not yield whole speech."""
