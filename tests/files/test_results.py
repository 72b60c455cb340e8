import csv

import pytest

from common.cli.options import parse_flags, recipe_of
from common.files.results import write_rows
from common.runtime.errors import InputError
from support import lines, samestep

TEXTS = ["=1+1", "+A1", "-A1", "@SUM(A1)", "\t=1", ["=a", "b"], "-1", -0.5, "a=b"]


@pytest.mark.parametrize(("name", "delimiter"), [("out.csv", ","), ("out.tsv", "\t")])
def test_a_text_stays_text_in_a_spreadsheet_and_json_has_it_verbatim(tmp_path, name, delimiter):
    for path in (tmp_path / name, tmp_path / "out.jsonl"):
        write_rows(path, [{"prediction": text} for text in TEXTS])
    with (tmp_path / name).open(newline="") as file:
        cells = [row["prediction"] for row in csv.DictReader(file, delimiter=delimiter)]
    assert cells == ["'=1+1", "'+A1", "'-A1", "'@SUM(A1)", "'\t=1", "'=a|b", "-1", "-0.5", "a=b"]
    assert [row["prediction"] for row in lines(tmp_path / "out.jsonl")] == TEXTS


@pytest.mark.parametrize("recipe", ["bert", "imagenet", "mnist", "translation"])
def test_an_output_that_cannot_be_written_is_refused_with_the_flags(recipe, tmp_path):
    (tmp_path / "file").touch()
    settings = recipe_of(f"recipes.{recipe}").predict_settings
    for output, message in {
        tmp_path: "takes a file",
        tmp_path / "file/out.csv": "which is no folder",
    }.items():
        with pytest.raises(InputError, match=message):
            parse_flags(settings, ["--input", "in", "--output", str(output)], "").check()


def test_the_command_ends_at_once_with_status_2(tmp_path):
    flags = ["--model", "resnet18", "--input", "nowhere", "--output", tmp_path]
    assert "--output takes a file" in samestep("predict", "imagenet", *flags, status=2)
