"""Recognises the GLUE tasks whose tables need special treatment."""

from common.files.tables import Table


def is_cola(table: Table) -> bool:
    """CoLA has no header: source, label, the linguist's mark, sentence."""
    if table.has_header or len(table.columns) != 4:
        return False
    return all(label in ("0", "1") and not mark.strip("*?#% ") for _, label, mark, _ in table.rows[:100])


def is_mrpc(table: Table) -> bool:
    """MRPC calls its label Quality, which in another table could be anything."""
    return {"quality", "#1_string"} <= set(table.columns)


def is_qqp(table: Table) -> bool:
    """QQP's first release has some lines broken in two, which are skipped without --skip-bad-rows."""
    return table.columns == ["id", "qid1", "qid2", "question1", "question2", "is_duplicate"]
