from numpy import *
from numpy import __version__ as __version__
