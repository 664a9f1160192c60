"""The command's entry. It listens for signals before it imports anything that takes time."""

import os

from jaxtrust.cli._interrupts import exit_on_interrupt, exit_without_stragglers, hold_interrupts


def main() -> None:
    """Runs the command line."""
    hold_interrupts()
    exit_on_interrupt()
    from jaxtrust.cli._app import build_app

    # TensorFlow only converts and checks here, and announces oneDNN whatever its log level.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
    with exit_without_stragglers():
        build_app()(prog_name="jaxtrust")
