"""`npu-tts estimate` runs the real engine against the dry run's clock. All its times are estimates.

`run` starts this package as a module, on the stand-in with no values. There `model` builds the engine at real size with
no weights, `traffic` sends it the loads of `bench`, and the `timeline` overlaps the host's measured time with the
device's estimated time. `result` turns the loads into the answer, which `text` and `plot` show.
"""
