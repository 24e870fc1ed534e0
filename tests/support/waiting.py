"""Waiting for a condition on an event loop."""

import asyncio


async def until(look):
    async with asyncio.timeout(60):
        while not look():  # noqa: ASYNC110 (what it looks at has no event)
            await asyncio.sleep(0.01)
