"""Updates as whole checkpoints, in a folder that the trainer and the server can both reach."""

import os
import shutil
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from lowroll.checkpoint.dialects import modelopt
from lowroll.checkpoint.writer.layout import Layout
from lowroll.planning import fetch
from lowroll.utils.files import translate_io_errors
from lowroll.weights.policy import NamedTensors


@dataclass
class CheckpointFolder:
    """A shared folder, which holds the last two updates, as a server may go back to the older."""

    path: Path
    _checkpoints: list[Path] = field(default_factory=list)

    def write(
        self, tensors: NamedTensors, layout: Layout, model: str | os.PathLike[str], version: int
    ) -> Path:
        """Quantize a policy into a checkpoint like `model`. After a fault, nothing is left."""
        configs = (fetch(model, name) for name in ("config.json", modelopt.FILE))
        with translate_io_errors(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            folder = Path(tempfile.mkdtemp(prefix=f"version-{version}-", dir=self.path))
            try:
                folder.chmod(self.path.stat().st_mode)
                for config in filter(None, configs):
                    shutil.copyfile(config, folder / config.name)
                layout.write(layout.quantize(tensors), folder)
            except BaseException:
                shutil.rmtree(folder)
                raise
            self._checkpoints.append(folder)
            while len(self._checkpoints) > 2:
                shutil.rmtree(self._checkpoints.pop(0))
        return folder
