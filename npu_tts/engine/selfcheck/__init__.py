"""The self-check: each fast path must pass a trial on this device before a model uses it.

`check` takes the verdicts from the `cache`, or has `process` run this package as a module. There `trials` builds the
same engine and tries each path. It writes its progress to a `journal`, so a crash or a hang can be traced to one path.
`autotune` times the implementations that pass, and `compiled` then tries CANN's static kernels.
"""
