"""Checks the driver, the cards, their memory and the processes that hold it."""

import os
import re
from collections.abc import Iterator
from dataclasses import asdict

from npu_tts.doctor.check import Check
from npu_tts.errors import NpuTtsError
from npu_tts.platform import chips, hardware, smi
from npu_tts.platform.host import has_card, in_dry_run

# An idle card shows memory in use for the driver's own tables: about 3 GiB of 64, and 5 of an Ascend 950's 128.
_IDLE_GIB, _IDLE_SHARE = 4, 1 / 16


def checks() -> Iterator[Check]:
    if in_dry_run():
        yield Check("card", "note", f"This is a dry run, which simulates an {os.environ['NPU_TTS_DRY_RUN_SOC']}.")
        return
    try:
        table = smi.ask()
        cards = smi.parse(table or "")
    except NpuTtsError as error:
        fix = "Check the driver on the host, and check that this user may read its devices."
        yield Check("driver", "error", str(error), fix)
        return
    if table is None and has_card():
        message = "There are Ascend devices but no npu-smi, so the free memory is not known."
        yield Check("driver", "warning", message, "Mount the host's npu-smi and driver folder into the container.")
    elif not cards:
        yield Check("card", "warning", "No Ascend card was found.", "With no card, use `npu-tts dry-run`.")
    if version := re.search(r"Version:\s*(\S+)", table or ""):
        yield Check("driver", "ok", f"npu-smi reports driver {version[1]}.", facts={"version": version[1]})
    for device, card in enumerate(cards):
        yield _card(device, card)
    try:
        hardware.visible(cards)
    except NpuTtsError as error:
        yield Check("card", "error", str(error), "Correct it, or unset it.")


def _card(device: int, card: smi.Card) -> Check:
    chip = chips.reported(card.name)
    facts = {"device": device, "chip": chip.name, "free_gib": card.free_gib} | asdict(card)
    name = card.name if chip.name in card.name else f"{chip.name} ({card.name})"
    said = f"Device {device}: {name}, {card.free_gib:.1f} of {card.total_gib:.1f} GiB free."
    faults = []
    if card.health != "OK":
        faults.append((f"Its health is {card.health}.", f"See `npu-smi info -t health -i {card.board}`."))
    if chip.family is chips.UNKNOWN:
        faults.append(("It is an unknown chip, so it gets the plain path.", "Expect no graphs and no fused operators."))
    if chip.family.stock == "unsupported":
        fix = "vllm-ascend does not support it. `npu-tts speak` and npu_tts.load run it on the plain path."
        faults.append((f"It is a {chip.family.name} chip, which runs {' and '.join(chip.family.dtypes)} only.", fix))
    if card.tenants or card.used_gib > max(_IDLE_GIB, _IDLE_SHARE * card.total_gib):
        named = ", ".join(f"{tenant.name} (pid {tenant.pid}, {tenant.gib:.1f} GiB)" for tenant in card.tenants)
        fix = "npu-tts plans for the free memory, but it shares the compute with them. Prefer an idle device."
        faults.append((f"Other tenants: {named or 'none that this container can see'}.", fix))
    message = " ".join([said, *(text for text, _ in faults)])
    return Check("card", "warning" if faults else "ok", message, " ".join(fix for _, fix in faults), facts)
