"""``cov`` and ``corrcoef`` of few variables. They go through BLAS, so only their rounding may differ from NumPy's."""

import numpy as np

from ..._program.types import Array, Function, Kwargs
from ..._runtime.team import Team
from .axes import LEAST_BYTES, PIECE_BYTES, over, rule, spans
from .sums import NARROW, add_rows


@rule
def divide_covariance(team: Team, function: Function, array: Array, options: Kwargs) -> object:
    known = {"y", "rowvar", "bias", "ddof"} if function is np.cov else {"y", "rowvar"}
    if options.keys() - known or options.get("y") is not None or array.ndim != 2 or array.dtype.char != "d":
        return NotImplemented
    table = array.T if options.get("rowvar", True) else array
    ddof = int(options.get("bias", False) == 0) if options.get("ddof") is None else options["ddof"]
    if array.nbytes < LEAST_BYTES or not 1 < table.shape[1] <= NARROW or type(ddof) is not int or ddof >= len(table):
        return NotImplemented
    mean = (add_rows(table) if table.flags.c_contiguous else table.sum(axis=0)) / len(table)
    # The parts do not depend on the team, so neither does the rounding.
    parts = spans(len(table), 2 * array.nbytes // PIECE_BYTES)
    means = np.empty_like(table[: len(table) // len(parts) + 1])
    means[...] = mean

    def products(part: slice) -> Array:
        centred = table[part] - means[: part.stop - part.start]
        result: Array = np.dot(centred.T, centred)
        return result

    result = np.zeros((len(mean),) * 2)
    for each in over(team, products, parts):
        result += each
    result *= 1 / (len(table) - ddof)
    if function is np.cov:
        return result
    deviations = np.sqrt(np.diag(result))
    return np.clip(result / deviations[:, None] / deviations, -1, 1)
