"""Estimates how long a kernel takes on an Ascend chip. It needs only the standard library.

`work` says what a kernel has to do, from its name and its operands. `timing` turns that into a range of time, with the
`constants` that were fitted to other people's measurements. No time here was measured by us.
"""
