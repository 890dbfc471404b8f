"""The programs in the manual's pages on torch and other libraries run as they are printed."""

import re
from pathlib import Path

import pytest
from support.libraries import cases

DOCS = Path(__file__).parents[1] / "docs"
PROGRAMS = {
    f"{page}-{number}": code
    for page in ("examples", "integrations", "torch")
    for number, code in enumerate(
        re.findall(r"```python\n(.*?)```", (DOCS / f"{page}.md").read_text("utf-8"), re.DOTALL)
    )
}


@cases("name", PROGRAMS)
def test_program(name):
    code = PROGRAMS[name]
    assert "assert " in code
    for package in re.findall(r"^(?:import|from) (\w+)", code, re.MULTILINE):
        pytest.importorskip(package)
    exec(compile(code, name, "exec"), {"__name__": name})
