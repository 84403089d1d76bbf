"""The names of vendors' libraries' functions. Imports no torch."""

import re

_VENDOR = re.compile(r"cu(blas|dnn|fft|sparse|solver|tensor)|cblas_|mkl_|dnnl_|_ZN4dnnl|\w*cpublas|[sdcz]ge(mm|mv)_")
_UPKEEP = re.compile(r"Create|Destroy|Set|Get|Find|Init|_[gs]et_")


def does_vendors_work(symbol: str) -> bool:
    return bool(_VENDOR.match(symbol)) and not _UPKEEP.search(symbol)
