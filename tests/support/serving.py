"""A real `bertsmith serve`, and a plain client for it."""

import csv
import http.client
import io
import json
import re
from contextlib import contextmanager
from dataclasses import dataclass

from support.running import PATIENCE, running


@dataclass(frozen=True)
class Reply:
    status: int
    headers: http.client.HTTPMessage
    text: str

    def ok(self):
        assert self.status == 200, self.text
        return self

    def json(self):
        return json.loads(self.ok().text)

    def lines(self):
        return [json.loads(line) for line in self.ok().text.split("\n")[:-1]]

    def rows(self):
        return list(csv.reader(io.StringIO(self.ok().text, newline="")))

    def refused(self, status, phrase):
        assert self.status == status and phrase in json.loads(self.text)["error"], (self.status, self.text)


class Endpoint:
    def __init__(self, process, address=None):
        self.process = process and process.wait_for("Serving ")
        self.host, port = (address or re.search(r"http://(.+:\d+)", process.log())[1]).rsplit(":", 1)
        self.port = int(port)

    def connect(self):
        return http.client.HTTPConnection(self.host, self.port, timeout=PATIENCE)

    def request(self, method, path, body=None, **headers):
        connection = self.connect()
        connection.request(method, path, body, {key.replace("_", "-"): value for key, value in headers.items()})
        response = connection.getresponse()
        return Reply(response.status, response.headers, response.read().decode())

    def post(self, body, content_type="application/json", **headers):
        body = json.dumps(body) if isinstance(body, dict | list) else body
        body = body.encode() if isinstance(body, str) else body
        return self.request("POST", "/invocations", body, content_type=content_type, **headers)


@contextmanager
def serving(*model, **options):
    with running("serve", *model, port=0, **options) as process:
        yield Endpoint(process)
