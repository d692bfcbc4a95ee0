"""Serves a checkpoint that has no config.json and no tokenizer, both of which vLLM needs in order to start.

vLLM gets a stub: a temporary folder that has both, and that names the checkpoint. The user's folder is not changed.
"""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from tokenizers.models import BPE
from tokenizers.pre_tokenizers import ByteLevel

from npu_tts.config import models, ports
from npu_tts.errors import InputError
from npu_tts.models.checkpoint import locate
from npu_tts.platform.outputs import write_text

_KEY = "npu_tts_checkpoint"
_POSITIONS = 32768  # the most that the engine takes. vLLM refuses a max_model_len past a config's own


def needed_for(name: str, revision: str | None) -> Path | None:
    """Return the checkpoint of `name` if it needs a stub. A checkpoint on a hub is downloaded first."""
    path = Path(name).expanduser()
    if not path.exists() and (models.collection_of(name) or ":" in name):
        try:
            path = locate(name, revision)
        except InputError:
            if models.collection_of(name):  # any other name may mean something to vLLM
                raise
    elif not path.exists() and _is_found_on_hub(name, revision):
        path = locate(name, revision)
    return path if path.exists() and models.found(path) and not models.described(models.reader(path)) else None


def _is_found_on_hub(name: str, revision: str | None) -> bool:
    """It downloads only the small files by which a port knows a folder that has no usable config.json."""
    if any(name.lower() == model.hub_id.lower() and not model.port.found_by for model in models.every_model()):
        return False
    with suppress(InputError):  # the name may mean something to vLLM
        files = [file for port in ports.registered() for file in port.found_by]
        return bool(files and models.found(locate(name, revision, only=files)))
    return False


def write(folder: Path, checkpoint: Path, architecture: str) -> None:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as ARCHITECTURES

    model_type = next(kind for kind, name in ARCHITECTURES.items() if name == architecture)
    config = {"model_type": model_type, "architectures": [architecture], "max_position_embeddings": _POSITIONS}
    write_tokenizer(folder)
    write_text(folder / "config.json", json.dumps(config | {_KEY: str(checkpoint.absolute())}))


def write_tokenizer(folder: Path) -> str:
    """Write a byte tokenizer for vLLM to start with. It is never used, because our frontend tokenizes the text.

    vLLM then does not open the checkpoint's own tokenizer, which may need trust_remote_code.
    """
    tokenizer = Tokenizer(BPE({byte: token for token, byte in enumerate(sorted(ByteLevel.alphabet()))}, []))
    tokenizer.pre_tokenizer = ByteLevel(add_prefix_space=False)
    write_text(folder / "tokenizer.json", tokenizer.to_str())
    write_text(folder / "tokenizer_config.json", json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
    # vLLM looks for a config beside a tokenizer. Without one, each process logs two errors and sleeps between them.
    write_text(folder / "config.json", json.dumps({"model_type": "llama"}))
    return str(folder)


def checkpoint_of(model_config: Any) -> Path:
    """The checkpoint that a running server was started on."""
    return locate(getattr(model_config.hf_config, _KEY, model_config.model), model_config.revision)
