import importlib.util

import pytest

if importlib.util.find_spec("pytensor") is None:
    collect_ignore_glob = ["*.py"]


@pytest.fixture
def offloaded(monkeypatch):
    """Treat the CPU as a device with memory of its own. Gives the list of transfers made."""
    from torchferry.pytensor import _shared_variables

    transfers = []

    def counted(name):
        transfer = getattr(_shared_variables, name)
        return lambda *args: transfers.append(name) or transfer(*args)

    monkeypatch.setattr(_shared_variables, "shares_host_memory", lambda device: False)
    monkeypatch.setattr(_shared_variables, "upload", counted("upload"))
    monkeypatch.setattr(_shared_variables, "download", counted("download"))
    return transfers
