from npu_tts.engine.spec import EngineSpec as EngineSpec  # TEMPORARY
