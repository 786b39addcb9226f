import importlib.util

import pytest

if importlib.util.find_spec("pytensor") is None:
    collect_ignore_glob = ["*.py"]


@pytest.fixture
def offloaded(monkeypatch):
    """Treat the CPU as a device with memory of its own. Gives the list of transfers made."""
    from torchferry.pytensor._function import device_state

    transfers = []

    def counted(name):
        transfer = getattr(device_state, name)
        return lambda *args: transfers.append(name) or transfer(*args)

    monkeypatch.setattr(device_state, "shares_host_memory", lambda device: False)
    monkeypatch.setattr(device_state, "upload", counted("upload"))
    monkeypatch.setattr(device_state, "download", counted("download"))
    return transfers
