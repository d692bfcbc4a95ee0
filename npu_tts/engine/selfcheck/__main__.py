"""The self-check's child: `python -m npu_tts.engine.selfcheck PARENT_ID SPEC_FILE JOURNAL_FILE`."""

import gc
import os
import pickle
import sys
import traceback
from pathlib import Path

from npu_tts.engine.selfcheck.journal import Disagreement, Journal
from npu_tts.engine.selfcheck.trials import TrialPolicy
from npu_tts.errors import NpuTtsError
from npu_tts.platform.child import end_with_parent
from npu_tts.platform.host import hide_unusable_torch_npu


def main(spec_file: Path, journal: Journal) -> None:
    hide_unusable_torch_npu()
    gc.freeze()  # each capture collects garbage, and would search all of torch for it
    try:
        spec, known = pickle.loads(spec_file.read_bytes())
        journal.write(**TrialPolicy(known, journal).examine(spec))
    except Disagreement as error:
        journal.write(outcome="wrong", message=str(error))
    except NpuTtsError as error:
        journal.write(outcome=type(error).__name__, message=str(error))
    except Exception as error:  # a driver, a compiler and torch each have their own
        traceback.print_exc()
        journal.write(outcome="raised", message=f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    end_with_parent()  # a child that hangs must not keep the card after its parent is killed
    if os.getppid() == int(sys.argv[1]):  # otherwise the parent has ended already
        main(Path(sys.argv[2]), Journal(Path(sys.argv[3])))
    os._exit(0)  # after a device error, a normal exit may never finish
