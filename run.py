"""Run the pyro-gpode command line from a checkout."""

import sys

from pyro_gpode.cli import main

if __name__ == "__main__":
    sys.exit(main())
