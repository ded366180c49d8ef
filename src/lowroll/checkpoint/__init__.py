"""A model's files: reading them in any dialect, and writing them."""

from lowroll.checkpoint.files import TensorHeader
from lowroll.checkpoint.inventory import Inventory, StoredWeight
from lowroll.checkpoint.json_section import JsonSection
from lowroll.checkpoint.reader import Checkpoint
from lowroll.checkpoint.storage import WeightStorage
from lowroll.checkpoint.tokenizer import load_tokenizer, read_eos_token_ids
