"""Weight updates that land whole or change nothing. docs/sync.md gives the protocol."""

from lowroll.sync.folder import FolderSender, Watcher
from lowroll.sync.receiver import Conflict, Receiver
from lowroll.sync.sender import Sender, State
