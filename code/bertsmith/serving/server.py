"""The HTTP server for SageMaker's hosting contract: one process, with a thread for each copy of the model.

The event loop only moves bytes, so /ping answers under load.
"""

import asyncio
import os
import socket
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import uvicorn
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from bertsmith import stopping
from bertsmith.errors import UserError, as_job_error, plural, quote
from bertsmith.models.folders import UNFINISHED, open_model
from bertsmith.models.manifest import Manifest
from bertsmith.process import log, log_error
from bertsmith.serving.batcher import Batcher
from bertsmith.serving.options import ServerOptions
from bertsmith.serving.requests import RequestError, RequestParser
from bertsmith.serving.responses import ResponseWriter
from bertsmith.tasks import TASKS

BATCH_ROWS = {False: 64, True: 512}  # by whether there is a GPU
DRAIN_SECONDS = 25  # SageMaker kills after 30
KEEP_ALIVE_SECONDS = 75  # longer than a proxy's, so that it never sends on a connection that is closing


MAX_BUFFERED_PAYLOADS = 10  # of the largest size
UPLOAD_SECONDS = 60
LARGE_BYTES = 2**15  # from here a request is read and written on a thread

T = TypeVar("T")


def serve(model: Path, options: ServerOptions) -> None:
    """The port is claimed first, to fail at once, but accepts only when the model is ready."""
    with _bound(options) as listener:
        with stopping.interrupting(), open_model(model) as (folder, manifest):
            batcher, on_gpu = _load(folder, manifest, options)
        app = build_app(manifest, options, batcher, on_gpu)
        config = uvicorn.Config(
            app,
            log_config=None,
            access_log=False,
            lifespan="off",
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=DRAIN_SECONDS,
        )
        listener.listen(config.backlog)
        host = f"[{options.host}]" if ":" in options.host else options.host
        log(f"Serving {model} on http://{host}:{listener.getsockname()[1]}")
        _Server(config).run([listener])


class _Server(uvicorn.Server):
    async def on_tick(self, counter: int) -> bool:
        """A signal may have come just before uvicorn put its own handlers in."""
        return await super().on_tick(counter) or bool(stopping.requested())


def _bound(options: ServerOptions) -> socket.socket:
    # asyncio turns Nagle's delay off only for a socket that names TCP.
    listener = socket.socket(socket.AF_INET6 if ":" in options.host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((options.host, options.port))
    except OSError as error:
        listener.close()
        place = f"{quote(options.host)}, port {options.port}"
        raise UserError(f"Cannot listen on {place}: {error.strerror}. Set --host or --port.") from None
    return listener


def _load(folder: Path, manifest: Manifest, options: ServerOptions) -> tuple[Batcher, bool]:
    import torch

    from bertsmith.hardware import detect_machine
    from bertsmith.serving.predictor import load

    machine = detect_machine()
    if machine.unusable_gpu:
        log(f"Warning: A GPU IS PRESENT BUT UNUSED: {machine.unusable_gpu}. The model runs on the CPU.")
    if not manifest.finished:
        log(UNFINISHED)
    workers = options.workers or machine.gpus or 1
    torch.set_num_threads(max(1, torch.get_num_threads() // workers))
    devices = [f"cuda:{index % machine.gpus}" if machine.gpus else "cpu" for index in range(workers)]
    rows = BATCH_ROWS[bool(machine.gpus)] // (8 if TASKS[manifest.task].generates else 1)  # a row is many passes
    batcher = Batcher([load(folder, manifest, device) for device in devices], rows)
    log(f"Loaded {plural(workers, 'worker')} on {machine.gpu_name or 'the CPU'}.")
    return batcher, bool(machine.gpus)


def build_app(manifest: Manifest, options: ServerOptions, batcher: Batcher, on_gpu: bool) -> Starlette:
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
    def __init__(self, manifest: Manifest, options: ServerOptions, batcher: Batcher) -> None:
        self._manifest, self._options, self._batcher = manifest, options, batcher
        self._parser = RequestParser(manifest, options)
        self._buffered: dict[int, int] = {}  # each request's bytes so far

    async def respond(self, request: Request) -> Response:
        try:
            return await self._answer(request, await self._receive(request))
        except RequestError as error:
            retry = {"Retry-After": "1"} if error.status == 503 else None
            return JSONResponse({"error": str(error)}, error.status, retry)
        except ClientDisconnect:
            return Response(status_code=400)
        except Exception as error:
            log_error(message := str(as_job_error(error)))
            return JSONResponse({"error": message.partition("\n")[0]}, 500)
        finally:
            self._buffered.pop(id(request), None)

    async def _receive(self, request: Request) -> bytes:
        limit, body = self._options.payload_bytes, bytearray()
        too_large = RequestError(413, f"A request may have {limit / 2**20:g} MB. Split it, or raise max_payload_mb.")
        busy = RequestError(503, "The queue is full. Try again shortly, or add instances.")
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        if len(self._buffered) >= self._options.max_queue:
            raise busy
        self._buffered[id(request)] = 0
        try:
            async with asyncio.timeout(UPLOAD_SECONDS):
                async for chunk in request.stream():
                    body += chunk
                    self._buffered[id(request)] = len(body)
                    if len(body) > limit:
                        raise too_large
                    if sum(self._buffered.values()) > MAX_BUFFERED_PAYLOADS * limit:
                        raise busy
        except TimeoutError:
            raise RequestError(408, f"The request did not arrive within {UPLOAD_SECONDS} seconds.") from None
        return bytes(body)

    async def _answer(self, request: Request, body: bytes) -> Response:
        async def run(work: Callable[[], T]) -> T:
            return await asyncio.to_thread(work) if len(body) > LARGE_BYTES else work()

        headers = request.headers
        parsed = await run(partial(self._parser.read, body, headers.get("content-type", ""), headers.get("accept", "")))
        writer = ResponseWriter(parsed, self._manifest, self._options.output_labels_count)
        answered: asyncio.Future[Any] = asyncio.wrap_future(self._batcher.submit(writer.examples, writer.add))
        gone = asyncio.ensure_future(request.receive())  # after the body, only a disconnect can come
        try:
            await asyncio.wait([answered, gone], return_when=asyncio.FIRST_COMPLETED)
            if not answered.done():
                raise ClientDisconnect
            answered.result()
        finally:
            answered.cancel()
            gone.cancel()
        attributes = {"X-Amzn-SageMaker-Custom-Attributes": writer.attributes}
        return Response(await run(writer.body), media_type=parsed.response_type, headers=attributes)
