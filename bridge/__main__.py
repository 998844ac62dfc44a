"""`python -m dlbridge`."""

import sys

from dlbridge.cli import main

sys.exit(main())
