"""`ltc-scale check` for launchers: `deepspeed launch/check.py CONFIG [key=value ...]`."""

import sys

from ltc_scale.cli import main

if __name__ == "__main__":
    sys.exit(main(["check", *sys.argv[1:]]))
