def pytest_configure(config):
    config.addinivalue_line("markers", "triton: runs in the Triton environment")
