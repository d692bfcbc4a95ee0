"""`npu-tts make-checkpoint`."""

from pathlib import Path

import click

from npu_tts.platform.host import hide_unusable_torch_npu


@click.command("make-checkpoint")
@click.argument("name")
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@click.option(
    "--size",
    type=click.Choice(["tiny", "deep", "real"]),
    default="tiny",
    show_default=True,
    help="deep has the real depth, and so the real launch counts, at tiny widths.",
)
@click.option("--seed", type=int, default=0, show_default=True)
@click.option(
    "--frames",
    type=click.IntRange(0, 10_000),
    help="The noise ends after about this many frames, a reference clip's included. 0 never ends. "
    "[default: the model's own]",
)
def make_checkpoint(name: str, folder: Path, size: str, seed: int, frames: int | None) -> None:
    """Write seeded random weights in the layout of a released model. They make noise, not speech.

    NAME is a release's name or hub id. A wrong one lists them all.
    """
    hide_unusable_torch_npu()
    from npu_tts import models

    models.make_checkpoint(name, folder, size, seed, frames)
    click.echo(folder)
