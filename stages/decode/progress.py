"""Shows that a forward pass is going on, so that a slow step can be told from a hung one."""

from ctypes import c_int64

LAYERS_RUN = c_int64()
"""The model adds one for each layer. It is a C integer, because the CPU kernels run all layers in one call."""
