from click.testing import CliRunner

from npu_tts.cli import cli


def test_no_summary_is_cut():
    listed = " ".join(CliRunner().invoke(cli, ["--help"]).output.partition("Commands:")[2].split())
    assert "..." not in listed and "find how many streams stay real time. estimate" in listed
