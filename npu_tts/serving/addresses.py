"""Keeps a client's URL from making the server fetch from its own host or network."""

import asyncio
import socket
from collections.abc import Awaitable, Callable, Container
from contextvars import ContextVar
from ipaddress import IPv4Address, IPv6Address, IPv6Network, ip_address
from typing import Any

import aiohttp
from vllm.exceptions import VLLMValidationError

from npu_tts.errors import InputError

_NAT64 = IPv6Network("64:ff9b::/96")
_trusted: ContextVar[bool] = ContextVar("trusted", default=False)  # whether the current hop may connect anywhere


class Refused(VLLMValidationError, InputError):
    """vLLM keeps the message of a VLLMValidationError, and vLLM-Omni answers an InputError with 400."""


def is_public(text: str) -> bool:
    address = ip_address(text)
    if isinstance(address, IPv6Address):  # it may stand for an IPv4 address
        translated = IPv4Address(address.packed[-4:]) if address in _NAT64 else None
        address = address.ipv4_mapped or address.sixtofour or translated or address
    local = address.is_multicast or address.is_reserved or getattr(address, "is_site_local", False)
    return address.is_global and not local


async def _check(host: str) -> None:
    fix = "Send the clip as a data: URL, or start the server with this host in --allowed-media-domains."
    try:
        found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise Refused(f"The server cannot find the address of {host}. {fix}") from None
    if not all(is_public(str(info[4][0])) for info in found):
        raise Refused(f"The server does not fetch from {host}, which is private, loopback or link-local. {fix}")


def _socket(info: Any) -> socket.socket:
    """A second DNS lookup may give another address, so this checks the address that is really used."""
    family, kind, protocol, _, address = info
    if not _trusted.get() and not is_public(address[0]):
        raise OSError("This address is private, loopback or link-local.")
    return socket.socket(family, kind, protocol)


def session(allowed_hosts: Container[str]) -> aiohttp.ClientSession:
    """vLLM's own session, with a check before each hop of a redirect. The operator's proxy may have any address."""

    async def check_hop(
        request: aiohttp.ClientRequest, send: Callable[[aiohttp.ClientRequest], Awaitable[aiohttp.ClientResponse]]
    ) -> aiohttp.ClientResponse:
        host = request.url.raw_host or ""
        if not (allowed := host in allowed_hosts):
            await _check(host)
        _trusted.set(allowed or request.proxy is not None)
        return await send(request)

    connector = aiohttp.TCPConnector(socket_factory=_socket)
    return aiohttp.ClientSession(connector=connector, middlewares=(check_hop,), trust_env=True)
