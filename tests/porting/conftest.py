import pytest
import torch

pytest.register_assert_rewrite("tests.porting.parts")


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield
