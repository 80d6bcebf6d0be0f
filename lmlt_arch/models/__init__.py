"""Our subclasses of BasicSR's models. The training step is in sr_model.py."""

from basicsr.models import base_model as upstream_base
from basicsr.models import sr_model as upstream_sr
from basicsr.models import srgan_model as upstream_srgan
from basicsr.utils.registry import MODEL_REGISTRY

from lmlt_arch.config.components import look_up
from lmlt_arch.config.run_config import RunConfig
from lmlt_arch.models.base_model import BaseModel
from lmlt_arch.models.optimizer_modes import manage_modes
from lmlt_arch.models.sr_model import SRModel
from lmlt_arch.models.srgan_model import SRGANModel

_OURS: dict[type, type[BaseModel]] = {
    upstream_srgan.SRGANModel: SRGANModel,
    upstream_sr.SRModel: SRModel,
    upstream_base.BaseModel: BaseModel,
}


def model_class(model_type: str) -> type[BaseModel]:
    """Returns our subclass of the model that an option file names.

    A class that derives from one of BasicSR's, such as `SwinIRModel` or the user's own, gets ours
    as a second base. Its own methods come first, and `super()` in them reaches ours.
    """
    named = look_up(MODEL_REGISTRY, model_type, "model_type")
    if named in _OURS:
        return _OURS[named]
    ours = next((ours for base, ours in _OURS.items() if issubclass(named, base)), BaseModel)
    return type(named.__name__, (named, ours), {})


def has_plain_step(model_type: str) -> bool:
    """Whether the model uses our `SRModel.optimize_parameters` without overriding it."""
    return model_class(model_type).step_owner() is SRModel


def keeps_a_pool(model: object) -> bool:
    """Whether the model mixes its batches in a pool of pairs, as Real-ESRGAN's do."""
    return hasattr(model, "_dequeue_and_enqueue")


def build_model(config: RunConfig, opt: dict | None = None) -> BaseModel:
    """Builds the model. Its constructor gets BasicSR's dict, as other people's classes expect."""
    kind = model_class(config.options.model_type)
    model = kind.__new__(kind)
    model.attach(config)
    model.__init__(opt or config.for_basicsr())  # type: ignore[misc]
    manage_modes(model)
    return model
