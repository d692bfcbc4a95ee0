"""`npu-tts bench` measures how soon audio starts, whether it plays without gaps, and for how many streams.

A `Backend` (`embedded` or `server`) serves a `Load` of requests, and `traces` records when their audio arrives.
`sweep` chooses the loads, `result` stores the figures, and `text` and `plot` show them. Only `embedded` needs torch.
"""
