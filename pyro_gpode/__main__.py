"""`python -m pyro_gpode`, which is also how torchrun starts it."""

import sys

from pyro_gpode.cli import main

sys.exit(main())
