"""How long launchers and replicas wait for one another, and where hosts meet."""

import os

PORT = int(os.environ.get("BERTSMITH_PORT", 7777))
JOIN_SECONDS = float(os.environ.get("BERTSMITH_JOIN_SECONDS", 900))  # hosts do not all start at once
SILENCE_SECONDS = float(os.environ.get("BERTSMITH_SILENCE_SECONDS", 60))
TICK_SECONDS = 0.1
