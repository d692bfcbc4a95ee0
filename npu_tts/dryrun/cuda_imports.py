"""Finds the user's imports of packages that need CUDA, whether or not they succeed."""

import sys
from typing import Any

from npu_tts.dryrun import findings, frames
from npu_tts.dryrun.frames import Owner

_ATTENTION = "Use F.scaled_dot_product_attention with a bool mask. If the import is guarded, test the other path."
_PLAIN = "Its kernels are CUDA's. Use the model's plain PyTorch path. If the import is guarded, test that path."
_FIXES = {
    **dict.fromkeys(("flash_attn", "flash_attn_interface", "flash_attn_2_cuda", "flash_attn_3"), _ATTENTION),
    **dict.fromkeys(("xformers", "flashinfer", "sageattention"), _ATTENTION),
    **dict.fromkeys(("bitsandbytes", "transformer_engine", "mamba_ssm", "causal_conv1d"), _PLAIN),
    **dict.fromkeys(("tensorrt", "tensorrt_llm", "torch_tensorrt", "pycuda", "cupy"), _PLAIN),
    "apex": "NVIDIA's apex needs CUDA. Use torch's own norms, or torch_npu.npu_rms_norm.",
    "deepspeed": "Its injected inference kernels are CUDA's. Run the model without init_inference.",
    "triton": "A card needs triton-ascend, and kernels that were tuned for CUDA need porting. Prefer the plain path.",
    "pynvml": "It asks NVIDIA's driver. Use torch.npu.mem_get_info, or npu-smi.",
}


class _Finder:
    """Only watches. A library that imports one of these can work without it, so that is not a finding."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> None:
        if name not in _FIXES:
            return
        importing = False  # as opposed to asking whether it is installed
        for frame in frames.stack():
            importing |= frame.f_code.co_name == "_find_and_load"
            if "importlib" in str(frame.f_globals.get("__name__")) or frame.f_code.co_name in ("find_spec", "_import"):
                continue
            if importing and frames.owner(frame) is Owner.USER:
                findings.note("cuda_import", name, _FIXES[name])
            return


def watch() -> None:
    sys.meta_path.insert(0, _Finder())
