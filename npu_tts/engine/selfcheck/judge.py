from npu_tts.engine.selfcheck.check import using_policy as policyd_by  # noqa: F401  # TEMPORARY
