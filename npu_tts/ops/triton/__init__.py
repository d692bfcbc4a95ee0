"""Our Triton kernels, with one source for Ascend and CUDA. Only `runners` can be imported without Triton.

Every kernel computes in fp32 and rounds once, when it stores its result. Its first argument, `work`, is the number of
independent items. The programs divide those among themselves in a loop, because Ascend needs one program for each core
and CUDA one for each item.

Triton does not specialise on any integer argument. So a card runs the same variants that the compile check sees, apart
from alignment hints. Vectors are compared in fp32, except for the bounds of a load or store, because Ascend runs
integer comparisons on its slow scalar unit.
"""
