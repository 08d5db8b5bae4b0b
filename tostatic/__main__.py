"""`python -m tostatic`, the same as the `tostatic` command."""

import sys

from .cli import main

sys.exit(main())
