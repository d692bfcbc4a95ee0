"""Each way to start a process does one i0 on the device, which is a CPU fallback, and returns its value."""

import multiprocessing
import subprocess
import sys

import torch

import npu_tts


def work(number):
    return torch.i0(torch.full((2,), float(number), device="npu") * 2).sum().item()


class Numbers:
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return torch.tensor([index, work(4)])


if __name__ == "__main__":
    if sys.argv[1:]:
        sys.exit(print(work(sys.argv[1])))
    with npu_tts.stage("first"):  # so that the fork finds counts to inherit
        results = [float(subprocess.check_output([sys.executable, __file__, "1"]))]
    for number, method in ((2, "spawn"), (3, "fork")):
        with multiprocessing.get_context(method).Pool(1) as pool:  # leaving it kills the worker
            results += pool.map(work, [number])
    loader = torch.utils.data.DataLoader(Numbers(), num_workers=1, multiprocessing_context="spawn")
    results += [(batch.npu() + 0)[0, 1].item() for batch in loader]
    late = torch.utils.data.DataLoader(torch.arange(4.0), 2, num_workers=1, pin_memory=True)  # the device is open now
    assert [(batch.npu(non_blocking=True) * 2).tolist() for batch in late] == [[0, 2], [4, 6]]
    expected = [2 * torch.i0(torch.tensor(2.0 * number)).item() for number in (1, 2, 3, 4, 4)]
    torch.testing.assert_close(results, expected)
