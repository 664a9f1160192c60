"""Each threat model's strength on ResNet-4B, beside the counts recorded for the benchmark's own.

Run it as `python -m benchmarks.threat_table`. It exits with 1 if an attack leaves over 3 more of the
100 images standing, other than one whose original moves the image at zero strength.
"""

import json
import sys
import time

import jaxtrust as jt
from benchmarks._case import DATA
from benchmarks._images import leading_images, model_path
from jaxtrust.attacks import threats

_SLACK = 3


def main() -> int:
    """Prints the table, and gives the exit status."""
    recorded = json.loads((DATA / "images/expected.json").read_text())["other_attacks"]
    model = jt.load(model_path(recorded["model"]))
    x, y = leading_images(recorded["model"], recorded["points"])
    print("| Attack | Strength | Standing | Under the original | Gradients | CPU seconds |")
    is_weak = False
    for run in (each for each in recorded["runs"] if each["strength"] > 1e-6):
        start = time.process_time()
        result = threats.attack(model, x, y, threat=run["attack"], strength=run["strength"])
        counts = int(result.robust.sum()), run["robust_correct"]
        cost = result.num_gradients, f"{time.process_time() - start:.1f}"
        print("", run["attack"], run["strength"], *counts, *cost, "", sep=" | ", flush=True)
        is_weak |= counts[0] > counts[1] + _SLACK and run["attack"] != "ElasticAttack"
    return int(is_weak)


if __name__ == "__main__":
    sys.exit(main())
