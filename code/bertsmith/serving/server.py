"""`bertsmith serve`: one process, with a thread for each copy of the model."""

import socket
from pathlib import Path

import uvicorn

from bertsmith import stopping
from bertsmith.faults import UserError, counted, quote
from bertsmith.log import say
from bertsmith.models.manifest import Manifest
from bertsmith.models.saved import UNFINISHED, opening
from bertsmith.serving.app import build_app
from bertsmith.serving.batcher import Batcher
from bertsmith.serving.options import Options

BATCH_ROWS = {False: 64, True: 512}  # by whether there is a GPU
DRAIN_SECONDS = 25  # SageMaker kills after 30
KEEP_ALIVE_SECONDS = 75  # longer than a proxy's, so that it never sends on a connection that is closing


def serve(model: Path, options: Options) -> None:
    """The port is claimed first, to fail at once, but accepts only when the model is ready."""
    with _bound(options) as listener:
        with stopping.interrupting(), opening(model) as (folder, manifest):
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
        say(f"Serving {model} on http://{host}:{listener.getsockname()[1]}")
        _Server(config).run([listener])


class _Server(uvicorn.Server):
    async def on_tick(self, counter: int) -> bool:
        """A signal may have come just before uvicorn put its own handlers in."""
        return await super().on_tick(counter) or bool(stopping.requested())


def _bound(options: Options) -> socket.socket:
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


def _load(folder: Path, manifest: Manifest, options: Options) -> tuple[Batcher, bool]:
    import torch

    from bertsmith.machine import survey
    from bertsmith.serving.predictor import load

    machine = survey()
    if machine.unusable_gpu:
        say(f"Warning: A GPU IS PRESENT BUT UNUSED: {machine.unusable_gpu}. The model runs on the CPU.")
    if not manifest.finished:
        say(UNFINISHED)
    workers = options.workers or machine.gpus or 1
    torch.set_num_threads(max(1, torch.get_num_threads() // workers))
    devices = [f"cuda:{index % machine.gpus}" if machine.gpus else "cpu" for index in range(workers)]
    rows = BATCH_ROWS[bool(machine.gpus)] // (8 if manifest.task == "causal_lm" else 1)  # a row is many passes
    batcher = Batcher([load(folder, manifest, device) for device in devices], rows)
    say(f"Loaded {counted(workers, 'worker')} on {machine.gpu_name or 'the CPU'}.")
    return batcher, bool(machine.gpus)
