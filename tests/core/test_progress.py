"""Slow work says that it is still going on, and quick work says nothing."""

from helpers import quick, wait_until
from jaxship.core import progress


@quick
def test_only_slow_work_is_reported(capsys, monkeypatch):
    monkeypatch.setattr(progress, "_PATIENCE_SECONDS", 3600)
    with progress.if_slow("tracing"):
        pass
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(progress, "_PATIENCE_SECONDS", 0.01)
    with progress.if_slow("tracing"):
        wait_until(lambda: "tracing: " in capsys.readouterr().err)
