"""The asyncio client, and calls that are cancelled or interrupted."""

import asyncio
import signal
import threading

import blockscale
import pytest
from blockscale import AsyncClient, Client, _tasks

from .support import eventually, metric, same, varied

TENSOR = varied(300, 520)


def test_it_has_every_method_of_the_blocking_client():
    public = [name for name in dir(Client) if not name.startswith("_")]
    assert all(asyncio.iscoroutinefunction(getattr(AsyncClient, name)) for name in public)


def test_calls_overlap_and_errors_arrive(client):
    tensors = [varied(60 + i, 300) for i in range(20)]

    async def main():
        async with AsyncClient(client.address, band_bytes=16384, shared_memory=True) as waiting:
            with pytest.raises(blockscale.InvalidArgumentError, match="NaN at"):
                await waiting.quantize(TENSOR * float("nan"), "mxfp8")
            results = await asyncio.gather(*(waiting.quantize(x, "nvfp4") for x in tensors))
        with pytest.raises(blockscale.UnavailableError, match="closed"):
            await waiting.info()
        return results

    assert all(map(same, asyncio.run(main()), client.quantize_many(tensors, "nvfp4")))


@pytest.fixture
def in_flight(monkeypatch):
    """Is set once an RPC that can be cancelled has been sent."""
    sent, wait_for = threading.Event(), _tasks.Scope.wait_for
    monkeypatch.setattr(_tasks.Scope, "wait_for", lambda *both: (sent.set(), wait_for(*both)))
    return sent


def stop(server):
    server.process.send_signal(signal.SIGSTOP)
    with open(f"/proc/{server.process.pid}/status") as status:
        eventually(lambda: status.seek(0) or "stopped" in status.read())


def test_a_cancelled_call_gives_up_its_slot(server, client, in_flight):
    async def main():
        async with AsyncClient(server.address, shared_memory=True) as waiting:
            out = await waiting.quantize(TENSOR, "mxfp8")
            regions = waiting._client._connect().regions
            assert len(regions._idle_slots) == 1
            stop(server)
            in_flight.clear()
            call = asyncio.create_task(waiting.quantize(-TENSOR, "mxfp8", out=out))
            await asyncio.to_thread(in_flight.wait)
            call.cancel()
            with pytest.raises(asyncio.CancelledError):
                await call
            assert not regions._idle_slots
            server.process.send_signal(signal.SIGCONT)
            assert same(await waiting.quantize(TENSOR, "mxfp4"), client.quantize(TENSOR, "mxfp4"))
            assert same(out, client.quantize(TENSOR, "mxfp8"))

    asyncio.run(main())
    eventually(lambda: metric(server, "regions") == 0)


def test_a_cancelled_upload_leaves_nothing_resident(server):
    async def main():
        async with AsyncClient(server.address, band_bytes=16) as waiting:
            call = asyncio.create_task(waiting.upload(TENSOR))
            while (await waiting.usage()).rpcs < 20:
                await asyncio.sleep(0.001)
            call.cancel()
            with pytest.raises(asyncio.CancelledError):
                await call

    asyncio.run(main())
    eventually(lambda: metric(server, r'memory_bytes\{pool="resident"') == 0)


def test_ctrl_c_ends_a_stalled_call_and_leaves_the_client_usable(server, in_flight):
    def interrupt():
        in_flight.wait()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with Client(server.address, band_bytes=16384) as client:
        expected = client.quantize(TENSOR, "mxfp8")
        stop(server)
        in_flight.clear()
        with pytest.raises(KeyboardInterrupt):
            threading.Thread(target=interrupt).start()
            client.quantize(TENSOR, "mxfp8")
        signal.signal(signal.SIGINT, previous)
        server.process.send_signal(signal.SIGCONT)
        assert same(client.quantize(TENSOR, "mxfp8"), expected)


def test_a_result_that_its_cancellation_overtakes_is_released_if_it_is_new(server):
    async def cancel_once_finished(call):
        jobs, submit = [], waiting._threads.submit
        waiting._threads.submit = lambda run: jobs.append(submit(run)) or jobs[0]
        task = asyncio.create_task(call)
        await asyncio.sleep(0)
        jobs[0].result()
        del waiting._threads.submit
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    async def main():
        async with waiting:
            kept = await waiting.quantize_resident(TENSOR, "mxfp8")
            await cancel_once_finished(waiting.upload(TENSOR))
            await cancel_once_finished(waiting.quantize_resident(TENSOR, into=kept))
            await cancel_once_finished(waiting.resident(kept.handle))
            assert metric(server, "handles") == 1
            await waiting.release(kept)

    waiting = AsyncClient(server.address)
    asyncio.run(main())
