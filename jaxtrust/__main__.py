"""`python -m jaxtrust`."""

from jaxtrust.cli import main

if __name__ == "__main__":
    main()
