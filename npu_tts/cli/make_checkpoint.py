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
    help="tiny is for quick tests. deep has the real number of layers, so it gives the real launch counts.",
)
@click.option("--seed", type=int, default=0, show_default=True)
@click.option(
    "--frames",
    type=click.IntRange(0, 10_000),
    help="The model stops after about this many frames, including those of a reference clip. With 0 it never stops. "
    "[default: the model's own]",
)
def make_checkpoint(name: str, folder: Path, size: str, seed: int, frames: int | None) -> None:
    """Write a checkpoint with random weights.

    The checkpoint has the layout of a released model, and it makes noise, not speech. NAME is a release's name or hub
    id. If the name is unknown, the error lists all releases.
    """
    hide_unusable_torch_npu()
    from npu_tts import models

    models.make_checkpoint(name, folder, size, seed, frames)
    click.echo(folder)
