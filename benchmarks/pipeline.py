"""The baseline for prediction: the transformers pipeline, on a file or behind a plain uvicorn app."""

import argparse
import csv
import json
import threading
from pathlib import Path

import transformers
import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.responses import JSONResponse
from starlette.routing import Route


def serve(classify, port):
    lock = threading.Lock()  # threads that ran the model at once would only fight over the cores

    def answer(texts):
        with lock:
            return classify(texts)

    async def invocations(request):
        return JSONResponse(await run_in_threadpool(answer, (await request.json())["inputs"]))

    routes = [Route("/ping", lambda _: JSONResponse({})), Route("/invocations", invocations, methods=["POST"])]
    uvicorn.run(Starlette(routes=routes), port=port, log_level="error")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--file", type=Path)
    parser.add_argument("--out", type=Path)
    parser.add_argument("--port", type=int)
    options = parser.parse_args()
    classify = transformers.pipeline("text-classification", options.model, top_k=None, truncation=True, batch_size=32)
    if options.port:
        return serve(classify, options.port)
    with options.file.open(newline="", encoding="utf-8") as file:
        texts = [row["text"] for row in csv.DictReader(file)]
    options.out.write_text("".join(json.dumps(scores) + "\n" for scores in classify(texts)))


if __name__ == "__main__":
    main()
