"""The same rows in each format of table."""

import csv
import json

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq


def write_table(path, header, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    records = [dict(zip(header, row, strict=True)) for row in rows] if header else []
    all_rows = [header, *rows] if header else rows
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(records), path)
    elif path.suffix == ".xlsx":
        workbook = openpyxl.Workbook()
        for row in all_rows:
            workbook.active.append(row)
        workbook.save(path)
    elif path.suffix in (".json", ".jsonl"):
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
    else:
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file, delimiter="\t" if path.suffix == ".tsv" else ",").writerows(all_rows)
    return path
