"""vLLM starts only on a folder with a config.json and a tokenizer. A checkpoint with neither is served through a stub:
a temporary folder that has both, and that names the checkpoint. The user's own folder is never written to.
"""

import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from tokenizers.models import BPE
from tokenizers.pre_tokenizers import ByteLevel

from npu_tts.config import models
from npu_tts.errors import InputError
from npu_tts.models.checkpoint import locate

_KEY = "npu_tts_checkpoint"
_POSITIONS = 32768  # the most that the engine takes. vLLM refuses a max_model_len past a config's own


def needed_for(name: str, revision: str | None) -> Path | None:
    """The checkpoint that `name` stands for, if it is one that vLLM cannot open. A hub's is downloaded."""
    path = Path(name).expanduser()
    if not path.exists() and (models.collection_of(name) or ":" in name):
        try:
            path = locate(name, revision)
        except InputError:
            if models.collection_of(name):  # any other name may mean something to vLLM
                raise
    return path if path.exists() and models.found(path) and not models.described(models.reader(path)) else None


def write(folder: Path, checkpoint: Path, architecture: str) -> None:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as ARCHITECTURES

    model_type = next(kind for kind, name in ARCHITECTURES.items() if name == architecture)
    config = {"model_type": model_type, "architectures": [architecture], "max_position_embeddings": _POSITIONS}
    write_tokenizer(folder)
    (folder / "config.json").write_text(json.dumps(config | {_KEY: str(checkpoint.absolute())}))


def write_tokenizer(folder: Path) -> str:
    """One of bytes, for vLLM to start with. On our pipeline it encodes nothing, since the frontend reads the text.

    vLLM then never opens the checkpoint's own, which may name code that it would have to be told to trust.
    """
    tokenizer = Tokenizer(BPE({byte: token for token, byte in enumerate(sorted(ByteLevel.alphabet()))}, []))
    tokenizer.pre_tokenizer = ByteLevel(add_prefix_space=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
    # vLLM looks for a config beside a tokenizer. Without one, each process logs two errors and sleeps between them.
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"}))
    return str(folder)


def checkpoint_of(model_config: Any) -> Path:
    """The checkpoint that a running server was started on."""
    return locate(getattr(model_config.hf_config, _KEY, model_config.model), model_config.revision)
