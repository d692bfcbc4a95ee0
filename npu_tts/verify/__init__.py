"""`npu-tts verify` compares the fast path with the plain path, on the user's own card and weights.

`paths` loads the two engines, and `work` makes their requests. `operators` checks each kernel alone. `checks` compares
the two paths step by step, with the functions of `measures`. `speeches` times both paths and keeps their audio, which
`words` can score. `report` builds the stored report, `privacy` removes names from it, and `text` prints it.
"""
