from numpy.version import *
