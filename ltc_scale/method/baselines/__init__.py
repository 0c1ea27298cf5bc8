"""What LtC-MSDA is compared with, on the same loop, data and augmentation."""
