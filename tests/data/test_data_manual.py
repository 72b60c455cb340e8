import re
import sys

import pytest

from support import ROOT, TORCHRUN, run


@pytest.mark.parametrize("launcher", [[sys.executable], [*TORCHRUN, 2]], ids=["python", "torchrun"])
def test_the_examples_run(tmp_path, launcher):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/data.md").read_text(), re.DOTALL)
    script = tmp_path / "examples.py"
    script.write_text("\n".join([*examples, "print('the end')", "dist.is_initialized() and dist.barrier()"]))
    assert len(examples) > 10
    assert "the end" in run(*launcher, script, cwd=tmp_path)
