"""``python -m parallel_device``."""

from ._runner.command import main

if __name__ == "__main__":
    raise SystemExit(main())
