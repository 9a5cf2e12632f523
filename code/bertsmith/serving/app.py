"""The HTTP side of SageMaker's hosting contract. The event loop only moves bytes, so /ping answers under load."""

import asyncio
import os
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from bertsmith.faults import as_job_error
from bertsmith.log import complain
from bertsmith.models.manifest import Manifest
from bertsmith.serving.batcher import Batcher
from bertsmith.serving.calls import Refusal
from bertsmith.serving.options import Options
from bertsmith.serving.reader import Reader
from bertsmith.serving.replies import Reply

PAYLOADS_IN_HAND = 10  # of the largest size
UPLOAD_SECONDS = 60
LARGE_BYTES = 2**15  # from here a request is read and written on a thread

T = TypeVar("T")


def build_app(manifest: Manifest, options: Options, batcher: Batcher, on_gpu: bool) -> Starlette:
    async def ping(_: Request) -> Response:
        return Response("\n", media_type="application/json")

    async def execution_parameters(_: Request) -> Response:
        # The SDK's local mode, which shows by its capital T, refuses the spelling that the service documents.
        strategy = "MultiRecord" if os.environ.get("SAGEMAKER_BATCH") == "True" else "MULTI_RECORD"
        # One at a time keeps a file's header ahead of its rows. 6 MB could outlast a request's 600 s on a CPU.
        size = max(1, min(6 if on_gpu else 1, options.payload_bytes // 2**20))
        return JSONResponse({"MaxConcurrentTransforms": 1, "BatchStrategy": strategy, "MaxPayloadInMB": size})

    return Starlette(
        routes=[
            Route("/ping", ping, methods=["GET", "POST"]),
            Route("/execution-parameters", execution_parameters),
            Route("/invocations", Invocations(manifest, options, batcher).respond, methods=["POST"]),
        ]
    )


class Invocations:
    def __init__(self, manifest: Manifest, options: Options, batcher: Batcher) -> None:
        self._manifest, self._options, self._batcher = manifest, options, batcher
        self._reader = Reader(manifest, options)
        self._in_hand: dict[int, int] = {}  # each request's bytes so far

    async def respond(self, request: Request) -> Response:
        try:
            return await self._answer(request, await self._receive(request))
        except Refusal as refusal:
            retry = {"Retry-After": "1"} if refusal.status == 503 else None
            return JSONResponse({"error": str(refusal)}, refusal.status, retry)
        except ClientDisconnect:
            return Response(status_code=400)
        except Exception as error:
            complain(message := str(as_job_error(error)))
            return JSONResponse({"error": message.partition("\n")[0]}, 500)
        finally:
            self._in_hand.pop(id(request), None)

    async def _receive(self, request: Request) -> bytes:
        limit, body = self._options.payload_bytes, bytearray()
        too_large = Refusal(413, f"A request may have {limit / 2**20:g} MB. Split it, or raise max_payload_mb.")
        busy = Refusal(503, "The queue is full. Try again shortly, or add instances.")
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        if len(self._in_hand) >= self._options.max_queue:
            raise busy
        self._in_hand[id(request)] = 0
        try:
            async with asyncio.timeout(UPLOAD_SECONDS):
                async for chunk in request.stream():
                    body += chunk
                    self._in_hand[id(request)] = len(body)
                    if len(body) > limit:
                        raise too_large
                    if sum(self._in_hand.values()) > PAYLOADS_IN_HAND * limit:
                        raise busy
        except TimeoutError:
            raise Refusal(408, f"The request did not arrive within {UPLOAD_SECONDS} seconds.") from None
        return bytes(body)

    async def _answer(self, request: Request, body: bytes) -> Response:
        async def run(work: Callable[[], T]) -> T:
            return await asyncio.to_thread(work) if len(body) > LARGE_BYTES else work()

        headers = request.headers
        call = await run(partial(self._reader.read, body, headers.get("content-type", ""), headers.get("accept", "")))
        reply = Reply(call, len(self._manifest.labels), self._options.output_labels_count)
        answered: asyncio.Future[Any] = asyncio.wrap_future(self._batcher.submit(reply.examples, reply.add))
        gone = asyncio.ensure_future(request.receive())  # after the body, only a disconnect can come
        try:
            await asyncio.wait([answered, gone], return_when=asyncio.FIRST_COMPLETED)
            if not answered.done():
                raise ClientDisconnect
            answered.result()
        finally:
            answered.cancel()
            gone.cancel()
        attributes = {"X-Amzn-SageMaker-Custom-Attributes": reply.attributes}
        return Response(await run(reply.body), media_type=call.reply_type, headers=attributes)
