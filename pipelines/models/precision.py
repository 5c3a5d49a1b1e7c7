"""The numeric precisions at which a model can be deployed."""

from enum import StrEnum


class Precision(StrEnum):
    """A deployment precision: the `dtype` of a result, and the suffix in `STUDY/12:int8`."""

    FP32 = "fp32"
    INT8 = "int8"
