"""The one way in for data, and the files that commands write. docs/inputs.md states the rules.

options    The flags that every recipe shares.
text       Bytes become text.
splits     Which files are the training, validation and test sets.
tables     A table's header and rows, on top of `delimited` and `records`.
columns    Which column is which field of a recipe's plain row.
holdout    Validation rows from the training data.
account    What was taken as what, and what was left out.
cache      Prepared data, built once, as `ragged` arrays for instance.
"""

from common.files import account
from common.files.cache import cached, digest_source
from common.files.cards import ModelCard
from common.files.columns import Columns, Field, Row, Rows, is_missing
from common.files.digest import digest_arrays, digest_file, digest_files, digest_value, file_stamps
from common.files.downloads import downloaded, on_disk
from common.files.holdout import as_ids, content_id, count_shared, hold_out
from common.files.labels import MinusOne, in_order, is_number, label_name
from common.files.options import Reading, SplitRule, Splitting
from common.files.outputs import check_new_folder
from common.files.ragged import Ragged, write_ragged
from common.files.results import row_id, write_rows
from common.files.splits import Splits, check_patterns, find_splits, split_in
from common.files.tables import Table, column_name, table_format
from common.files.text import opened, read_bytes, read_lines, read_text, unpacked_name
from common.files.threads import map_in_threads

__all__ = [
    "Columns",
    "Field",
    "MinusOne",
    "ModelCard",
    "Ragged",
    "Reading",
    "Row",
    "Rows",
    "SplitRule",
    "Splits",
    "Splitting",
    "Table",
    "account",
    "as_ids",
    "cached",
    "check_new_folder",
    "check_patterns",
    "column_name",
    "content_id",
    "count_shared",
    "digest_arrays",
    "digest_file",
    "digest_files",
    "digest_source",
    "digest_value",
    "downloaded",
    "file_stamps",
    "find_splits",
    "hold_out",
    "in_order",
    "is_missing",
    "is_number",
    "label_name",
    "map_in_threads",
    "on_disk",
    "opened",
    "read_bytes",
    "read_lines",
    "read_text",
    "row_id",
    "split_in",
    "table_format",
    "unpacked_name",
    "write_ragged",
    "write_rows",
]
