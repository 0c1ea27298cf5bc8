"""A distributed trainer for multi-source domain adaptation with LtC-MSDA."""
