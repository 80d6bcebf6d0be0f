"""The model of a run: the class that the file names, with ours beneath it."""

from copy import deepcopy
from unittest.mock import patch

from basicsr.models.base_model import BaseModel
from basicsr.models.sr_model import SRModel
from basicsr.models.srgan_model import SRGANModel
from basicsr.utils.registry import MODEL_REGISTRY
from torch import Tensor

from lmlt_arch.config.option_file import Options
from lmlt_arch.models.base_model import SafeModel
from lmlt_arch.models.sr_model import TunedSRModel
from lmlt_arch.models.srgan_model import TunedSRGANModel
from lmlt_arch.plugin.registration import look_up
from lmlt_arch.training.pool import keeps_a_pool

_STAND_INS = {SRGANModel: TunedSRGANModel, SRModel: TunedSRModel, BaseModel: SafeModel}


def model_class(model_type: str) -> type[SafeModel]:
    """The named class's own methods still come first."""
    named = look_up(MODEL_REGISTRY, model_type, "model_type")
    bases: tuple[type, ...] = (named,)
    if theirs := next((base for base in _STAND_INS if issubclass(named, base)), None):
        bases = (named,) * (named is not theirs) + (_STAND_INS[theirs],)
    return type(named.__name__, bases, {})


def takes_our_step(model_type: str) -> bool:
    """As it is. A step of the model's own may still call ours."""
    return model_class(model_type).optimize_parameters is TunedSRModel.optimize_parameters


def assemble(opt: Options) -> SafeModel:
    kind = model_class(opt["model_type"])
    if opt["num_gpu"] or not keeps_a_pool(kind):
        return kind(deepcopy(opt))
    # The Real-ESRGAN models send their simulators and their pool to CUDA on any machine.
    stays_here = patch.object(Tensor, "cuda", lambda tensor, *_: tensor)
    model = stays_here(lambda: kind(deepcopy(opt)))()
    model.feed_data = stays_here(model.feed_data)
    model.jpeger.register_forward_hook(lambda *call: call[-1].contiguous())  # `filter2D` views it
    return model
