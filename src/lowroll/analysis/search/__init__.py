"""The search for the cheapest mix of formats that meets a budget of KL or of bytes."""

from lowroll.analysis.search.result import SearchResult, save_plot
from lowroll.analysis.search.searcher import Budget, search_plan
