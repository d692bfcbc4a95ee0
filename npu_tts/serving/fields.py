"""Refuses the fields of a speech request that the model does not use. Upstream would silently ignore them."""

from collections.abc import Collection, Mapping
from difflib import get_close_matches
from typing import Any

from npu_tts.errors import InputError

_OF_OTHER_MODELS = ("ref_audio_2", "ambient_sound", "duration_seconds")
_ALIASES = ("speaker", "references")  # upstream turns them into other fields


def refuse(request: Any, title: str, *names: str) -> None:
    if given := [name for name in (*_OF_OTHER_MODELS, *names) if getattr(request, name, None) is not None]:
        raise InputError(f"{title} does not use {' or '.join(given)}. Leave that out.")


def options(request: Any, title: str, known: Collection[str], elsewhere: Mapping[str, str]) -> dict[str, Any]:
    """The request's `extra_params`. `elsewhere` maps the reference implementation's option names to ours."""
    given = {name: value for name, value in (request.extra_params or {}).items() if value is not None}
    for name in sorted(given.keys() - set(known)):
        if name in type(request).model_fields:
            raise InputError(f"{name} is a field of the request itself. Move it out of extra_params.")
        nearest = elsewhere.get(name) or next(iter(get_close_matches(name[:100], known, n=1)), None)
        hint = f" Did you mean {nearest}?" if nearest else ""
        raise InputError(
            f"{title} has no option {name[:100]!r}.{hint} extra_params takes: {', '.join(known) or 'none'}."
        )
    return given


def check_body(body: Mapping[str, Any], fields: Collection[str], known: Collection[str]) -> None:
    """Refuse a key that is close to a known name. Other keys pass, because gateways add their own, such as `user`."""
    for name in sorted(body.keys() - {*fields, *_ALIASES}):
        if body[name] is not None and (close := get_close_matches(name[:100], [*fields, *known], n=1, cutoff=0.8)):
            where = "" if close[0] in fields else " in extra_params"
            raise InputError(f"A request has no field {name[:100]!r}. Did you mean {close[0]}{where}?")
