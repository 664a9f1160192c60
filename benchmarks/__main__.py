"""`python -m benchmarks [--quick] [--out FILE] [WORD ...]`."""

import sys

from benchmarks._runner import main

if __name__ == "__main__":
    main(sys.argv[1:])
