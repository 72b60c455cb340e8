import re
import sys

import pytest

from support import ROOT, TORCHRUN, python_path, run


def test_the_library_installs_alone_and_runs_the_plain_loop_beside_another_common(tmp_path):
    source, site, work = (tmp_path / name for name in ("source", "site", "work"))
    source.mkdir()
    run("cp", "-r", ROOT / "pyproject.toml", ROOT / "common", source)
    git = ["git", "-c", "user.name=samestep", "-c", "user.email=samestep@example.com", "-C", source]
    for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--no-verify", "-m", "Copy"]):
        run(*git, *words)
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--target", site]
    run(sys.executable, "-m", "pip", "install", *offline, f"git+{source.as_uri()}#subdirectory=common/data")
    assert sorted(entry.name for entry in site.iterdir()) == [
        "samestep_data",
        "samestep_data-0.1.0.dist-info",
    ]
    assert (site / "samestep_data/py.typed").exists()
    metadata = (site / "samestep_data-0.1.0.dist-info/METADATA").read_text()
    assert re.findall(r"Requires-Dist: (\w+)[^;\n]*$", metadata, re.MULTILINE) == ["numpy", "torch"]
    assert (site / "samestep_data/store/transport.py").exists() and "Provides-Extra: store" in metadata

    (work / "common").mkdir(parents=True)
    (work / "common/__init__.py").touch()
    (work / "common/utils.py").write_text("OWNER = 'the user'")
    loop = (ROOT / "examples/plain_ddp.py").read_text().replace("from common.data", "from samestep_data")
    (work / "loop.py").write_text(f"{loop}\nimport common.utils\nprint('common is', common.utils.OWNER)")
    output = run(*TORCHRUN, 2, "loop.py", cwd=work, env={"PYTHONPATH": python_path(work, site)})
    assert float(re.search(r"test loss (\S+) on 297 rows", output)[1]) == pytest.approx(0.4, abs=0.2)
    assert "common is the user" in output
