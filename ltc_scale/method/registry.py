"""Methods by the name that `method.name` gives."""

from ltc_scale.method.base import Method
from ltc_scale.method.dann import DANN
from ltc_scale.method.ltc import LtC
from ltc_scale.method.m3sda import M3SDA
from ltc_scale.method.oracle import Oracle
from ltc_scale.method.source_only import SourceOnly

METHODS: dict[str, type[Method]] = {
    "ltc": LtC,
    "source_only": SourceOnly,
    "dann": DANN,
    "m3sda": M3SDA,
    "oracle": Oracle,
}
