"""LtC-MSDA: a knowledge graph over the prototypes of each class in each domain."""
