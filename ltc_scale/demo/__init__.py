"""The demo: a synthetic DomainNet in miniature, and two runs on it."""
