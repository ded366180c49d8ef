"""Choosing a backend."""

from lowroll.errors import check_choice
from lowroll.kernels.interface import Backend


def select_backend(name: str) -> Backend:
    """The backend of that name. Each is imported only when chosen: Numba takes a while."""
    check_choice("backend", name, ("auto", "cpu", "reference"))
    if name == "reference":
        from lowroll.kernels import reference

        return reference
    from lowroll.kernels import cpu

    return cpu
