from pathlib import Path

from lmlt_arch import losses
from lmlt_arch.common import registry


def test_a_new_loss_is_one_file_and_a_decorator(monkeypatch):
    before = set(registry.registered_in("lmlt_arch.losses"))
    monkeypatch.setattr(registry, "_entries", list(registry._entries))
    monkeypatch.setattr(losses, "__path__", [*losses.__path__, str(Path.cwd())])
    Path("new_loss.py").write_text(
        "from lmlt_arch.common.registry import register\n@register\nclass NewLoss: pass\n"
    )
    assert set(registry.registered_in("lmlt_arch.losses")) == before | {"NewLoss"}
    assert "NewLoss" not in registry.registered_in("lmlt_arch.optimizers")
