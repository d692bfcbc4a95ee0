import sys

from npu_tts.dryrun import injection

sys.modules[__name__] = injection
