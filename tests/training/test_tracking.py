from common.cli.options import training_settings
from common.training.step import StepResult
from common.training.tracking import Tracker
from support import CPU, lines
from toy.train import main


def test_the_report_has_the_scores_and_needs_no_network(tmp_path):
    main(training_settings("toy", ["--out", str(tmp_path), "--max-steps", "3"]), CPU)
    report, last = (tmp_path / "report.html").read_text(), lines(tmp_path / "metrics.jsonl")[-1]
    assert f"<td>{last['eval']['accuracy']:.4g}</td>" in report and 0 < last["data_wait"] < 1
    assert report.count("src=") == report.count('src="data:') == 3 and "<nothing>" not in report


def test_a_slow_input_is_named_once_and_not_while_workers_start(tmp_path, caplog):
    tracker = Tracker(tmp_path, tmp_path, 0, 99, training_settings("toy", []), CPU)
    result, waits = StepResult({"loss": 1.0}, 1.0, None, []), [1.8] * 5 + [0.2] * 25 + [1.0] * 3
    for step, waited in enumerate(waits, 1):
        tracker.step(step, 8, 2.0, waited, result)
        tracker.record(step, 0, 0.1, result, None)
    assert [entry["data_wait"] for entry in lines(tmp_path / "metrics.jsonl")] == [wait / 2 for wait in waits]
    assert caplog.text.count("the input is the bottleneck") == caplog.text.count("50% of a step") == 1
