"""Showing a training job's status and log until it ends."""

import re
import time
from typing import Any

from botocore.exceptions import BotoCoreError, ClientError

from bertsmith.aws.clients import DENIED, Clients, code_of, is_passing
from bertsmith.log import say

LOG_GROUP = "/aws/sagemaker/TrainingJobs"
ENDINGS = ("Completed", "Failed", "Stopped")
POLL_SECONDS = 5.0
MOST_FAILURES = 60  # in a row; a laptop may be off the network for a while
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def follow(clients: Clients, name: str) -> dict[str, Any]:
    """Returns the job's last description."""
    log, status, failures, has_run = _Log(clients.logs, name), "", 0, False
    while True:
        try:
            job = clients.sagemaker.describe_training_job(TrainingJobName=name)
            if (now := _status(job)) != status:
                say(status := now)
            has_ended = job["TrainingJobStatus"] in ENDINGS
            if has_ended and has_run:
                time.sleep(POLL_SECONDS)  # its last lines reach CloudWatch late
            log.show_new()
            if has_ended:
                return job
            failures, has_run = 0, True
        except (BotoCoreError, ClientError) as error:
            if not is_passing(error) or (failures := failures + 1) > MOST_FAILURES:
                raise
            if failures == 1:
                say("Warning: AWS is throttling or out of reach. The job is not affected; still trying.")
        time.sleep(POLL_SECONDS)


def printable(text: str) -> str:
    """A log may quote the data, which must not drive the terminal."""
    return _CONTROLS.sub("", text)


def _status(job: dict[str, Any]) -> str:
    message = (job.get("SecondaryStatusTransitions") or [{}])[-1].get("StatusMessage", "")
    return printable(f"[{job.get('SecondaryStatus') or job['TrainingJobStatus']}] {message}").strip()


class _Log:
    """There is a stream for each host, and a new one after each spot restart."""

    def __init__(self, logs: Any, name: str) -> None:
        self._logs, self._name, self._is_denied = logs, name, False
        self._positions: dict[str, dict[str, str]] = {}

    def show_new(self) -> None:
        if self._is_denied:
            return
        paginator = self._logs.get_paginator("describe_log_streams")
        try:
            pages = paginator.paginate(logGroupName=LOG_GROUP, logStreamNamePrefix=f"{self._name}/")
            streams = [stream["logStreamName"] for page in pages for stream in page["logStreams"]]
            for stream in streams:
                self._show(stream, f"{stream.partition('/')[2].rpartition('-')[0]}: " if len(streams) > 1 else "")
        except ClientError as error:
            if code_of(error) in DENIED:
                self._is_denied = True
                say("Warning: Access to the job's log is denied, so only its status is shown.")
            elif code_of(error) != "ResourceNotFoundException":  # the group comes with an account's first job
                raise

    def _show(self, stream: str, host: str) -> None:
        """A page may be empty with more to follow; only a token that repeats marks the end."""
        while True:
            position = self._positions.get(stream, {})
            page = self._logs.get_log_events(
                logGroupName=LOG_GROUP, logStreamName=stream, startFromHead=True, **position
            )
            for event in page["events"]:
                say(host + printable(event["message"]).rstrip("\n"))
            self._positions[stream] = {"nextToken": page["nextForwardToken"]}
            if self._positions[stream] == position:
                return
