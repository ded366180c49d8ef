"""The cheapest mix of formats that meets a budget of KL or of bytes."""

from lowroll.analysis.search.searcher import Budget, Found, search
