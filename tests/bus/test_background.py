import asyncio

from fiamme.bus.background import Background


async def test_a_timer_can_start_a_task():
    background, ran = Background(), asyncio.Event()
    await background.open()

    async def run():
        ran.set()

    asyncio.get_running_loop().call_soon(background.start, run, "from a timer")
    try:
        await asyncio.wait_for(ran.wait(), 5)
    finally:
        await background.close()
