"""Weight updates that land whole or change nothing. docs/sync.md gives the protocol.

A `Sender` quantizes the policy into a stream, a `Transport` carries it, and a `Receiver` stages it
and swaps it in. Within one process, the policy goes straight to the receiver.
"""

from lowroll.sync.disk_store import DiskWeightStore
from lowroll.sync.folder import FolderClient, FolderWatcher
from lowroll.sync.frames import OutgoingUpdate
from lowroll.sync.receiver import Conflict, Receiver, ReceiverState, one_update_at_a_time
from lowroll.sync.rollout_engine import RolloutEngine
from lowroll.sync.sender import Sender, Transport, UpdateInfo
