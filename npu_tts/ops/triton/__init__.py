"""Our own kernels, one source for Ascend and CUDA. Only `runners` is imported where Triton is not installed.

Every kernel computes in fp32 and rounds once, on its way out. Its first argument, `work`, counts independent items,
which the programs share out in a loop: Ascend wants one program for each core, and CUDA one for each item. No integer
is specialised on, so a card runs the variants that the compile check sees, but for hints about alignment. Apart from
the bounds of a load or store, vectors are compared in fp32: Ascend leaves integer comparisons to its scalar unit.
"""
