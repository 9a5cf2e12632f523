"""Showing what a job or an endpoint wrote to CloudWatch."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from botocore.exceptions import BotoCoreError, ClientError

from bertsmith.aws.clients import DENIED, code_of, printable
from bertsmith.process import log, log_error, log_metrics

GROUPS = "/aws/sagemaker"
TAIL_STREAMS = 3
TAIL_LINES = 30


class TrainingLog:
    """There is a stream for each host, and a new one after each spot restart."""

    def __init__(self, logs: Any, name: str) -> None:
        self._logs = logs
        self._name = name
        self._is_denied = False
        self._group = f"{GROUPS}/TrainingJobs"
        self._positions: dict[str, dict[str, str]] = {}

    def show_new(self) -> None:
        if self._is_denied:
            return
        try:
            streams = list(_streams(self._logs, self._group, f"{self._name}/"))
            for stream in streams:
                host = stream.partition("/")[2].rpartition("-")[0]  # of JOB/algo-1-1700000000
                self._show(stream, f"{host}: " if len(streams) > 1 else "")
        except ClientError as error:
            if code_of(error) in DENIED:
                self._is_denied = True
                log("Warning: Access to the job's log is denied, so only its status is shown.")
            elif code_of(error) != "ResourceNotFoundException":  # the group comes with an account's first job
                raise

    def _show(self, stream: str, prefix: str) -> None:
        """A page may be empty with more to follow; only a token that repeats marks the end."""
        while True:
            position = self._positions.get(stream, {})
            page = self._logs.get_log_events(
                logGroupName=self._group, logStreamName=stream, startFromHead=True, **position
            )
            for event in page["events"]:
                log_metrics(prefix + printable(event["message"]).rstrip("\n"))
            self._positions[stream] = {"nextToken": page["nextForwardToken"]}
            if self._positions[stream] == position:
                return


def show_tail(logs: Any, group: str, prefix: str = "", since: float = 0) -> None:
    """The last lines of the newest streams, after a failure. Without a log, the failure still has to be reported."""
    group = f"{GROUPS}/{group}"
    lines = []
    with suppress(BotoCoreError, ClientError):
        for stream in list(_streams(logs, group, prefix))[-TAIL_STREAMS:]:
            page = logs.get_log_events(
                logGroupName=group, logStreamName=stream, startTime=int(since * 1000), limit=TAIL_LINES
            )
            lines += [f"  {printable(event['message']).rstrip()}" for event in page["events"]]
    log_error("\n".join([f"The end of the log in {group}:", *lines]) if lines else f"Found no log in {group}.")


def _streams(logs: Any, group: str, prefix: str) -> Iterator[str]:
    """The oldest first."""
    narrowed = {"logStreamNamePrefix": prefix} if prefix else {}
    pages = logs.get_paginator("describe_log_streams").paginate(logGroupName=group, **narrowed)
    streams = sorted(pages.search("logStreams[]"), key=lambda stream: stream.get("creationTime", 0))
    return (stream["logStreamName"] for stream in streams)
