"""`kernels/fit_cost_model.py`, on published measurements and on tables that the tests write."""

import csv
import io
import json

import pytest
from click.testing import CliRunner

from kernels.fit_cost_model import main
from npu_tts.costmodel.constants import CLASSES
from tests.support import shared_data

HEADER = "model chip type input_shapes input_dtypes output_shapes output_dtypes n median_us total_us".split()  # noqa: SIM905


def fit(*arguments):
    done = CliRunner().invoke(main, [*map(str, arguments), "--json"])
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout)


@pytest.mark.heavy
def test_the_table_is_the_fit_of_the_published_times_and_holds_on_unseen_ones():
    found = fit(shared_data("kernel-times"))
    for kind in ("matmul", "norm", "elementwise", "swiglu", "copy", "index"):
        assert found["classes"][kind]["costs"] == pytest.approx(CLASSES[kind].costs, rel=0.02)
    assert found["classes"]["matmul"]["median_error"] <= 0.3
    assert len(found["decode_steps"]) >= 3
    assert max(map(abs, found["decode_steps"].values())) <= 0.2


@pytest.mark.heavy
def test_it_takes_a_capture():
    assert fit(shared_data("captures/pt_qwen3_cann83"))["classes"]["elementwise"]["shapes"] >= 10


def norms(separator=",", ending="\n", time="{:.3f}"):
    """Norms that take 9 us and 2 us for each MB."""
    rows = csv.writer(text := io.StringIO(), delimiter=separator, lineterminator=ending)
    rows.writerow(HEADER)
    for count in (1, 2, 3, 5, 8, 13, 50, 100, 300, 700, 2000, 5000):
        described, us = (f"[[{count},4096]]", '["bfloat16"]'), time.format(9 + 2 * 4 * 4096 * count / 1e6)
        rows.writerow(["m", "910B3", "RmsNorm", *described, *described, 1, us, us])
    return text.getvalue()


@pytest.mark.parametrize(
    "content",
    [norms().encode(), norms(ending="\r\n\r\n").encode("utf-8-sig"), norms(";").encode(), norms("\t").encode("utf-16")],
    ids=["plain", "BOM, CRLF and blank rows", "semicolons", "UTF-16 and tabs"],
)
def test_it_finds_the_costs_that_made_a_table(tmp_path, content):
    (tmp_path / "kernels.csv").write_bytes(content)
    found = fit(tmp_path)["classes"]["norm"]
    assert found["costs"][:3] == pytest.approx([9, 0, 2], abs=0.05)
    assert found["median_error"] < 0.01


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (norms(time="soon"), "cannot be read"),
        (norms(time="nan"), "not finite"),
        ("".join(norms().splitlines(True)[:4]), "No class has the 10 shapes"),
    ],
    ids=["no number", "NaN", "too few"],
)
def test_a_bad_table_is_refused(tmp_path, content, message):
    (tmp_path / "kernels.csv").write_text(content)
    done = CliRunner().invoke(main, [str(tmp_path)])
    assert (done.exit_code, message in done.output) == (2, True)
