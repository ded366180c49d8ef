"""An engine in another process."""

from lowroll.remote.engine import RemoteEngine, connect
from lowroll.remote.http import is_url

__all__ = ["RemoteEngine", "connect", "is_url"]
