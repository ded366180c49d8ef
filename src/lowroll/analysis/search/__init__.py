"""The search for the cheapest mix of formats that meets a budget of KL or of bytes."""

from typing import Any

from lowroll.analysis.search.plot import SearchResult
from lowroll.analysis.search.searcher import Budget, search_plan
from lowroll.planning import Precision


class _Bars:
    def __init__(self, bars: Any) -> None:
        self._bars = bars

    def begin(self, stage: str, total: int | None = None) -> None:
        self._task = self._bars.add_task(stage, total=total)

    def advance(self, amount: int = 1) -> None:
        self._bars.advance(self._task, amount)


def search(
    model: str, format: str, budget: Budget, prompts: list[list[int]], bars: Any, **options: Any
) -> SearchResult:
    """Call `search_plan` with the arguments as `lowroll plan` has them."""
    precision = Precision(format, activations=options.pop("activations"), keep=options.pop("keep"))
    return search_plan(model, precision, budget, prompts, _Bars(bars), **options)
