"""An engine in another process."""

from lowroll.remote.base import Remote
from lowroll.remote.connection import connect
from lowroll.remote.engine import RemoteEngine
from lowroll.remote.http import is_url
