"""README.md in a saved model's folder: what the model learnt from, how it scores, and how it was made."""

from collections.abc import Mapping
from pathlib import Path

from common.files.atomic import write_text
from common.reports.exhibits import Listing
from common.reports.page import as_text
from common.reports.run_report import Summaries, scores_table

CARD = "README.md"
_BEGINNING = "---\ntags: [samestep]\n---\n"
"""The Hugging Face hub reads this block."""


def is_model_card(path: Path) -> bool:
    """Whether samestep wrote this file. It only describes a model, and is no part of it."""
    return path.name == CARD and path.read_bytes().startswith(_BEGINNING.encode())


def write_model_card(
    folder: Path, facts: Mapping[str, object], summaries: Summaries, command: str | None
) -> None:
    """A README that the recipe's own `export` has written stays."""
    if (path := folder / CARD).exists() and not is_model_card(path):
        return
    blocks = {
        "Training": as_text(Listing("", ["", ""], list(facts.items())))[1:],
        "Scores": as_text(scores_table(summaries)) if summaries else [],
        "The command that repeats the run": (command or "").splitlines(),
    }
    # Indented as code, so that no name or path is read as Markdown.
    sections = (
        f"\n## {title}\n\n" + "".join(f"    {line}\n" for line in lines)
        for title, lines in blocks.items()
        if lines
    )
    text = f"{_BEGINNING}\n# A model trained with samestep\n{''.join(sections)}"
    write_text(path, text.encode(errors="replace").decode())
