import pytest
import yaml

from npu_tts.platform import chips
from tests.config.samples import shipped_config


@pytest.mark.parametrize(
    ("name", "soc"),
    [("910b", "Ascend910B3"), ("Ascend910B4-1", "Ascend910B4-1"), ("a3", "Ascend910_9391"), ("310P3", "Ascend310P3")],
)
def test_names(name, soc):
    assert chips.parse_chip(name).soc == soc


@pytest.mark.parametrize("family", ["qwen3_tts", "voxcpm"])
def test_each_chip_has_a_config_in_a_dtype_that_it_runs(family):
    for chip in chips.CHIPS:
        config = yaml.safe_load(shipped_config(family, chip).read_text())
        assert config["dtype"] == chip.family.dtypes[0]
        assert config["pipeline"] == f"npu_tts_{family}"
