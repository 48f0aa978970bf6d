"""Where in the user's code an op comes from."""

import sys
from collections.abc import Hashable

from .._program.warning import LIBRARIES as LIBRARIES
from .._runtime.step import Site


def locate() -> tuple[Site, Hashable]:
    """The innermost line that is the user's, and which of its instructions is running."""
    frame = sys._getframe(2)
    while (code := frame.f_code).co_filename.startswith(LIBRARIES) and (caller := frame.f_back) is not None:
        frame = caller
    return (code.co_filename, frame.f_lineno), (id(code), frame.f_lasti)


def call_site() -> Site:
    return locate()[0]
