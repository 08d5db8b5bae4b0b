"""Matrix multiplication. A call site only plans; the work is done by kernels that every program shares."""

from .call import matmul, pack, packed_matrix, packed_size, packing_pays
from .layout import Matrix

__all__ = ["Matrix", "matmul", "pack", "packed_matrix", "packed_size", "packing_pays"]
