"""The names and the tables that the hardware reports, and what is planned for them."""

import pytest
import yaml
from click.testing import CliRunner

from npu_tts.cli.config import config
from npu_tts.doctor import cards
from npu_tts.errors import InputError, NpuTtsError
from npu_tts.platform import chips, hardware, smi
from tests.support import shared_data

TABLE = """\
| npu-smi 24.1.0                   Version: 24.1.0                                 |
+-------------+---------------+----------------------------------------------------+
| NPU   Name  | Health        | Power(W)    Temp(C)           Hugepages-Usage(page)|
| Chip        | Bus-Id        | AICore(%)   Memory-Usage(MB)  HBM-Usage(MB)        |
+=============+===============+====================================================+
| 0     {name}| OK            | 68.2        37                0    / 0             |
| 0           | 0000:C1:00.0  | 0           2048 / 15038      1024 / 32768         |
"""


def resolved(*options):
    done = CliRunner().invoke(config, ["resolve", "Qwen/Qwen3-TTS-12Hz-0.6B-Base", "--omni-version", "0.30", *options])
    assert done.exit_code == 0, done.output
    return yaml.safe_load(done.stdout)


@pytest.mark.parametrize("name", ["910A", "910B", "910ProA", "910ProB", "910PremiumA"])
def test_a_first_generation_chip_gets_no_bfloat16_and_no_graphs(npu_smi, name):
    npu_smi(TABLE.format(name=name))
    found = hardware.detect()
    assert (found.chip.family, found.free_gib) == (chips.FIRST, (31,))
    assert hardware.named(f"Ascend{name}").chip == found.chip, "as torch-npu names it"
    assert chips.family_of(f"Ascend{name}") is chips.FIRST
    (card,) = (check for check in cards.checks() if check.topic == "card")
    assert card.status == "warning" and "first-generation" in card.message and "910B3" not in card.message
    ours = resolved()
    assert (ours["dtype"], ours["stages"][0]["hf_overrides"]["graphs"]) == ("float16", False)
    assert "bfloat16" not in str(resolved("--profile", "safe"))
    with pytest.raises(InputError, match="first-generation"):
        chips.parse_chip(f"Ascend{name}")


@pytest.mark.parametrize("name", ["910", "910C", "A2", "A5", "9500", "310"])
def test_no_alias_applies_to_a_reported_name(npu_smi, name):
    npu_smi(TABLE.format(name=name))
    assert hardware.detect().chip.family is chips.UNKNOWN


@pytest.mark.parametrize(
    ("soc", "family"),
    [
        ("Ascend910_9363", "A3"),
        ("Ascend910_9361", "A3"),
        ("Ascend950PR_957b", "950"),
        ("Ascend950DT_95A2", "950"),
        ("Ascend950DT_9999", "950"),
    ],
)
def test_newer_chips_have_their_family(soc, family):
    assert chips.family_of(soc).name == hardware.named(soc).chip.family.name == family


def test_the_table_of_an_ascend_950(npu_smi):
    npu_smi(shared_data("reported-faults/npu-smi_950.txt").read_text())
    idle, shared = (check for check in cards.checks() if check.topic == "card")
    assert (idle.status, idle.message) == ("ok", "Device 0: Ascend950PR, 122.9 of 128.0 GiB free.")
    assert shared.message == (
        "Device 1: Ascend950PR, 103.4 of 128.0 GiB free. Other tenants: python (pid 4321, 19.5 GiB)."
    )
    tree = resolved()
    (stage,) = tree["stages"]
    assert (tree["dtype"], stage["max_num_seqs"], stage["hf_overrides"]) == ("bfloat16", 256, {"chunk_frames": 8})


def test_columns_may_move_and_new_ones_may_come():
    table = """\
| Health | NPU ID | Power(W)  Fan(%) | Name   |
| Bus-Id | Chip   | HBM-Usage(MB) Memory-Usage(MB) | Slot |
| Alarm  | 3      | -         40     | 910B4  |
| NA     | 1      | 1024/ 32768   7 / 9 |     |
| Process name | Owner | Process memory(MB) | NPU  Chip | Process id |
| VLLM::Engine Core | me | 512 | 3  1 | 77 |
|                   | me | NA  | 3  1 | 78 |
"""
    tenants = [smi.Tenant(77, "VLLM::Engine Core", 0.5), smi.Tenant(78, "", 0)]
    assert smi.parse(table) == [smi.Card(3, 1, "910B4", "Alarm", 32, 1, tenants)]


@pytest.mark.parametrize(("old", "new"), [("Health", "State"), ("1024 / 32768", "NA"), ("| 0           | 0000", "0")])
def test_a_table_that_lacks_a_value_is_refused(old, new):
    with pytest.raises(NpuTtsError, match="cannot read"):
        smi.parse(TABLE.format(name="910B3").replace(old, new))
