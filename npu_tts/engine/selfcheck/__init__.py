"""The self-check: a fast path must earn its place on this device before a model takes it.

`switches` reads what the user asked for. `judge` finds the verdicts in the `store`, or has `child` start a process in
which `trials` builds the same engine and tries each path, saying where it is in a
`journal`.
"""
