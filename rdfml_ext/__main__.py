"""`python -m rdfml_ext`, and so `torchrun -m rdfml_ext`."""

import sys

from rdfml_ext.cli import main

if __name__ == "__main__":
    sys.exit(main())
