"""`npu-tts verify`: the fast path against the plain one, on the user's own card and weights.

`paths` loads the two and runs the requests of `work` through them. `checks` compares what came out, by the `measures`,
and `speeches` times both and keeps their audio, which `words` can score. `report` is what is stored, less what
`privacy` takes out, and `text` shows it.
"""
