"""Both halves, with unbounded queues between them, as Serve has."""

import asyncio

import pytest

from draftloop.serve.backpressure import PIECE_BYTES, WINDOW_PIECES, Acknowledging, Paced

BODY = bytes(range(251)) * 20_000
WINDOW = (WINDOW_PIECES + 2) * PIECE_BYTES


class Exchange:
    """One request, whose client reads only while `reading` is set."""

    def __init__(self, replica):
        self.reading, self.hung_up = asyncio.Event(), asyncio.Event()
        self.forwarded, self.received, self.complete = 0, b"", False
        self._replica, self._queue = replica, asyncio.Queue()
        self.proxy = asyncio.create_task(
            Acknowledging(self._serve)({"type": "http"}, self._receive, self._write)
        )

    async def _serve(self, scope, receive, send):
        self.handler = asyncio.create_task(self._replica(scope, receive, self._forward))
        while not self.complete:
            await send(await self._queue.get())

    async def _forward(self, message):
        self.forwarded += len(message.get("body", b""))
        self._queue.put_nowait(message)

    async def _receive(self):
        await self.hung_up.wait()
        return {"type": "http.disconnect"}

    async def _write(self, message):
        await self.reading.wait()
        if message["type"] == "http.response.body":
            self.received += message["body"]
            self.complete = not message["more_body"]


def replying(chunk):
    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        for start in range(0, len(BODY), chunk):
            part = {"body": BODY[start : start + chunk], "more_body": start + chunk < len(BODY)}
            await send({"type": "http.response.body", **part})

    return app


async def settle():
    for _ in range(100):
        await asyncio.sleep(0)


@pytest.mark.parametrize("chunk", [10_000, PIECE_BYTES, PIECE_BYTES + 1, len(BODY)])
def test_a_reply_waits_for_its_reader_and_then_arrives_whole(chunk):
    async def main():
        replica = Paced(replying(chunk))
        slow, quick = Exchange(replica), Exchange(replica)
        quick.reading.set()
        await quick.proxy
        assert quick.received == BODY
        assert 0 < slow.forwarded <= WINDOW
        slow.reading.set()
        await slow.proxy
        assert slow.received == BODY

    asyncio.run(main())


def test_a_reader_that_has_stopped_is_cut_off_and_its_reply_is_not_marked_complete():
    async def main():
        stalled = Exchange(Paced(replying(len(BODY)), patience=0.02, grace=0.01))
        await settle()
        await stalled.handler
        stalled.reading.set()
        await settle()
        assert (0 < len(stalled.received) <= WINDOW, stalled.complete) == (True, False)

    asyncio.run(main())


def test_only_so_many_replies_wait_for_long():
    async def main():
        replica = Paced(replying(len(BODY)), patience=600, grace=0.01, most_waiting=2)
        crowd = [Exchange(replica) for _ in range(5)]
        await settle()
        while sum(x.handler.done() for x in crowd) < 3:
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.05)
        for patient in (waiting := [x for x in crowd if not x.handler.done()]):
            patient.reading.set()
            await patient.proxy
        assert [x.received == BODY for x in waiting] == [True, True]

    asyncio.run(main())


def test_a_disconnect_reaches_the_application():
    async def main():
        heard = []

        async def app(scope, receive, send):
            heard.append(await receive())

        exchange = Exchange(Paced(app))
        await settle()
        exchange.hung_up.set()
        await exchange.handler
        assert heard == [{"type": "http.disconnect"}]

    asyncio.run(main())
