"""Tasks: the built-in prompts and datasets, and the user's files of prompts."""

from lowroll.tasks.builtin import BUILT_IN_PROMPTS
from lowroll.tasks.encoding import encode_prompts
from lowroll.tasks.readers.prompts import Row, read_rows
