"""The model of a run: the class that the file names, with ours beneath it."""

from contextlib import nullcontext
from copy import deepcopy
from unittest.mock import patch

from basicsr.models.base_model import BaseModel
from basicsr.models.sr_model import SRModel
from basicsr.utils.registry import MODEL_REGISTRY
from torch import nn

from lmlt_arch.plugin.options.option_file import Options
from lmlt_arch.plugin.run.base_model import SafeModel
from lmlt_arch.plugin.run.sr_model import TunedSRModel


def model_class(model_type: str) -> type[SafeModel]:
    """The named class's own methods still come first."""
    named = MODEL_REGISTRY.get(model_type)
    bases: tuple[type, ...] = (named,)
    if issubclass(named, BaseModel):
        ours = TunedSRModel if issubclass(named, SRModel) else SafeModel
        bases = (ours,) if named is SRModel else (named, ours)
    return type(named.__name__, bases, {})


def takes_our_step(model_type: str) -> bool:
    """As it is. A step of the model's own may still call ours."""
    return model_class(model_type).optimize_parameters is TunedSRModel.optimize_parameters


def assemble(opt: Options) -> SafeModel:
    # The Real-ESRGAN models send their JPEG simulator to CUDA on any machine.
    on_the_cpu = patch.object(nn.Module, "cuda", lambda module, device=None: module)
    with nullcontext() if opt["num_gpu"] else on_the_cpu:
        model = model_class(opt["model_type"])(deepcopy(opt))
    if isinstance(jpeger := getattr(model, "jpeger", None), nn.Module):  # `filter2D` takes a view
        jpeger.register_forward_hook(lambda _module, _inputs, output: output.contiguous())
    return model
