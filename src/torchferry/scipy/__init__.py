"""SciPy's solvers on torch functions and modules."""

from torchferry import _formats
from torchferry._errors import missing_extra

try:
    import scipy  # noqa: F401
except ImportError as error:
    raise missing_extra("scipy") from error

from torchferry.scipy import special
from torchferry.scipy._ode.api import solve_ivp
from torchferry.scipy._optimize.minimize import minimize
from torchferry.scipy._optimize.objective import Objective
from torchferry.scipy._roots.root import root
from torchferry.scipy._sparse.spsolve import spsolve

__all__ = ["Objective", "minimize", "root", "solve_ivp", "special", "spsolve"]

_formats.publish(__name__)
