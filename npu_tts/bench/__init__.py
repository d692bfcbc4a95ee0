"""`npu-tts bench`: how soon audio starts, whether it plays without a gap, and how many streams that holds for.

A `Source` (`embedded` or `server`) serves a `Load` of requests, and `traces` note when their audio arrived. `sweep`
chooses the loads, and `result` is what is stored. `text` and `plot` show it. Only `embedded` needs torch.
"""
