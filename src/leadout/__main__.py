"""`python -m leadout`."""

import sys

from leadout.cli import main

sys.exit(main())
