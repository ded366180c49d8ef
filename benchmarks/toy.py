"""What `--toy` puts in the place of Granite and of GSM8K: a tiny random MoE, and made-up sums."""

import json
import runpy
import tempfile
from pathlib import Path

TINY = Path(__file__).parents[1] / "tests/support/tiny.py"


def write(folder: Path) -> None:
    """Write the model, its tokenizer, train.jsonl and test.jsonl into a new folder, all or none."""
    tiny = runpy.run_path(str(TINY))
    model = tiny["model"]("granitemoe", max_position_embeddings=1024, **tiny["BLOCKS"])
    rows = (
        {"question": f"What is {a} plus {a + 7}?", "answer": f"Add them.\n#### {2 * a + 7}"}
        for a in range(32)
    )
    lines = "".join(json.dumps(row) + "\n" for row in rows)
    folder.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        draft = tiny["save"](model, Path(scratch, "toy"))
        for split in ("train", "test"):
            (draft / f"{split}.jsonl").write_text(lines)
        draft.rename(folder)
