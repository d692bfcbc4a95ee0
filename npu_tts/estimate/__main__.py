"""The estimate's child: `python -m npu_tts.estimate PARENT_ID FOLDER`."""

import json
import os
import pickle
import sys
from pathlib import Path

from npu_tts.errors import InputError, NpuTtsError
from npu_tts.platform.child import end_with_parent


def main(folder: Path) -> None:
    import torch_npu  # noqa: F401  # the clock can be imported only after it

    from npu_tts.estimate.traffic import simulate

    try:
        answer = simulate(pickle.loads((folder / "spec").read_bytes()), folder / "model")
    except NpuTtsError as error:
        answer = {"error": str(error), "bad_input": isinstance(error, InputError)}
    (folder / "answer").write_text(json.dumps(answer))


if __name__ == "__main__":
    end_with_parent()
    if os.getppid() == int(sys.argv[1]):  # otherwise the parent has ended already
        main(Path(sys.argv[2]))
    os._exit(0)  # to free each of a large model's graphs would take seconds
