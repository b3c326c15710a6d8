"""Converts the trained example, and compares it with its source on held-out digits."""

from digits import training_and_held_out

import bnnrt
from bnnrt.cli import show
from bnnrt.models import EXAMPLE


def main() -> None:
    _, (images, labels) = training_and_held_out()
    print(f"Converting {EXAMPLE.name}\n")
    conversion = bnnrt.convert(EXAMPLE)
    show.report(conversion.report)

    print(f"\nRunning {len(images):,} held-out digits")
    verification = bnnrt.verify(EXAMPLE, conversion.model, inputs=images, labels=labels)
    show.verdict(verification)
    print()
    show.benchmark(bnnrt.bench(EXAMPLE, batch=250))
    raise SystemExit(0 if verification.passed else 1)


if __name__ == "__main__":
    main()
