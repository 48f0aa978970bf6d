"""Telling the specs of results while recording, by calling NumPy on arrays like the tensors."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ..._program.spec import form_of, spec_of, without_layout
from ..._program.template import leaves_of, substitute
from ..._program.types import Args, Function, Kwargs
from ..._tensor.handle import Handle


def sample_of(array: Any) -> Any:
    """Ones with the shape, dtype and order of a tensor. Anything else is left as it is."""
    if not isinstance(array, Handle):
        return array
    form = array._spec().forms[0]
    if not form.shape or form.strides is None:
        return np.ones(form.shape, form.dtype)
    return np.ones_like(as_strided(np.empty(1, form.dtype), form.shape, form.strides))


def foretell(result: Any, function: Function, args: Args, kwargs: Kwargs) -> Any:
    """Give a recorded result its spec, for a function whose arguments' values do not decide that."""
    if not isinstance(result, Handle) or not (value := result._ref.get()).replicated or value.spec is not None:
        return result
    specs = [leaf._known_spec() for leaf in leaves_of((args, kwargs)) if isinstance(leaf, Handle)]
    if None not in specs:
        with np.errstate(all="ignore"):
            trial = function(*substitute(args, sample_of), **substitute(kwargs, sample_of))
        dispatcher = result._device._dispatcher
        spec = spec_of([form_of(np.bool(trial) if type(trial) is bool else trial)] * dispatcher.count)
        is_laid_out = all(each and each.laid_out for each in specs)
        value.spec = dispatcher.backend.trusted(spec if is_laid_out else without_layout(spec))
    return result
