"""Every Python that the tests start runs this first, because conftest.py puts this folder on PYTHONPATH.

torch and vLLM create about a million objects when they are imported. With its default settings, the garbage collector
visits all of them many times during the import, and again at exit. That is a quarter of a short command's CPU time.
"""

import atexit
import gc
import os
import sys

gc.set_threshold(50_000, 20, 100)
atexit.register(gc.freeze)
if "NPU_TTS_TEST_FORK_FOLDER" in os.environ and "fork_server" not in sys.modules:
    import fork_server

    fork_server.start()
