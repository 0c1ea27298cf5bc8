"""The script for launchers: `deepspeed launch/train.py --config FILE [key=value ...]`."""

import sys

from ltc_scale.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
