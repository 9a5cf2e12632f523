"""`python -m bertsmith`."""

import sys

from bertsmith.cli import main

sys.exit(main())
