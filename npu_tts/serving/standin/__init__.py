def install() -> None:
    """The dry run now installs its own patches for vLLM."""
