"""The address guard by itself, in the serving environment. It connects only to the test's own server."""

import asyncio
import os
import sys

import aiohttp

from npu_tts.serving import addresses

URL = f"http://127.0.0.1:{sys.argv[1]}"
NOT_PUBLIC = """127.8.0.1 0.0.0.0 10.0.0.1 172.16.0.1 192.168.1.1 169.254.1.1 100.64.0.1 224.0.0.1 :: ::1 fe80::1%lo
fc00::1 fec0::1 ff02::1 ::ffff:10.0.0.1 ::10.0.0.1 64:ff9b::a00:1 2002:a00:1::"""
assert not [text for text in NOT_PUBLIC.split() if addresses.is_public(text)]
assert all(map(addresses.is_public, ("8.8.8.8", "2400:3200::1", "::ffff:8.8.8.8", "64:ff9b::808:808")))


async def outcome(url, allowed=()):
    async with addresses.session(allowed) as session:
        try:
            return (await session.get(url)).status
        except (addresses.Refused, aiohttp.ClientError) as error:
            return type(error)


async def passes(host):
    """As if the name had given a public address at its first look-up."""


async def main():
    os.environ["http_proxy"] = URL
    assert await outcome("http://clips.invalid/proxied", ["clips.invalid"]) == 200
    assert await outcome(f"{URL}/private") is addresses.Refused
    del os.environ["http_proxy"]
    addresses._check = passes
    assert await outcome(f"{URL}/rebound") is aiohttp.ClientConnectorError


asyncio.run(main())
