"""A module whose import wraps the checkpoint engine `files`, as a user wraps a third party's."""

from lowroll.integrations.verl import register

register("files")
