"""The model card that lies in a model's folder, as Markdown that also reads well as plain text."""

import html
import textwrap
from collections.abc import Sequence
from pathlib import Path

from mmrnet.report.facts import RunFacts
from mmrnet.storage import MODEL_CARD, atomic_write

_INTRODUCTION = (
    "This card describes the model in this folder. It holds no patient identifier. It is for "
    "people to read, and the model works without it."
)


def write_card(facts: RunFacts, performance: Sequence[str], folder: Path) -> None:
    """Write the card into a model folder. `performance` has paragraphs on how the model did."""
    warnings = [f"**Warning.** {text}" for text in facts.warnings]
    flagged = [f"**Audit.** {one['message']}" for one in facts.audit if one["flagged"]]
    sections = {
        "# Model card": [_INTRODUCTION, *warnings],
        "## The model": [f"**{name}:** {text}" for name, text in facts.card.items()],
        "## Performance": [*performance, *flagged],
        "## Methods": [*filter(None, facts.methods)],
    }
    blocks = [one for title, own in sections.items() if own for one in (title, *own)]
    # Names of scanners and of categories come from the user's files, and must stay text.
    escaped = (html.escape(one, quote=False).replace("[", r"\[") for one in blocks)
    text = "\n\n".join(textwrap.fill(one, 100, break_on_hyphens=False) for one in escaped)
    with atomic_write(folder / MODEL_CARD) as draft:
        draft.write_text(text + "\n", encoding="utf-8")
