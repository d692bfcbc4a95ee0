"""Each line with a comment must get that kind of finding on a 950, with the real STFT as its fix."""

import contextlib

import torch

wave, window = torch.randn(1, 200).npu(), torch.hann_window(16).npu()
spectrum = torch.randn(1, 9, 20, dtype=torch.complex64).npu()

for mode in (torch.no_grad, torch.inference_mode, torch.enable_grad):
    with mode():
        for _ in range(4):
            torch.istft(spectrum, 16, window=window)  # blocking_call
            wave.sum().item()
with contextlib.suppress(RuntimeError):
    torch.stft(wave, 16, window=window, return_complex=True)  # contract_violation
with contextlib.suppress(RuntimeError):
    spectrum @ spectrum.mT  # contract_violation
with contextlib.suppress(RuntimeError), torch.npu.graph(torch.npu.NPUGraph()):
    torch.istft(spectrum, 16, window=window)  # not_for_graphs
