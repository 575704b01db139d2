"""`python -m headlong`."""

import sys

from headlong._cli import main

if __name__ == "__main__":
    sys.exit(main())
