"""Ops that the linker has never heard of."""

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.op import Op


class Cbrt(Op):
    """Has no gradient."""

    __props__ = ()
    itypes = otypes = (pt.dvector,)

    def perform(self, node, inputs, outputs):
        if np.isnan(inputs[0]).any():
            raise FloatingPointError("NaN")
        outputs[0][0] = np.cbrt(inputs[0])


class SmoothCbrt(Cbrt):
    def pullback(self, inputs, outputs, cotangents):
        return [cotangents[0] / (3 * outputs[0] ** 2)]

    if not hasattr(Op, "pullback"):
        L_op = pullback
