from click.testing import CliRunner

from npu_tts.cli import cli


def command(*args):
    """Run `npu-tts` in this process, and return what it printed."""
    done = CliRunner().invoke(cli, [str(arg) for arg in args], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout
