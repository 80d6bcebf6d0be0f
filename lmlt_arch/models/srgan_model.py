"""The step of BasicSR's `SRGANModel`, with everything that sr_model.py adds except compiling."""

from typing import cast

import torch
from basicsr.models import srgan_model as upstream
from torch import Tensor, nn

from lmlt_arch.common.errors import UserError
from lmlt_arch.losses.resnet_features import ResNetFeatureDiscriminator, ResNetFeatureLoss
from lmlt_arch.metrics.resnet_distance import Features
from lmlt_arch.models.criteria import Criterion
from lmlt_arch.models.sr_model import (
    Losses,
    MicroBatch,
    SRModel,
    autocast_forward,
    compute_losses,
    sum_losses,
)

_LOGGED_AS = {f"l_{name}": f"l_g_{name}" for name in ("pix", "freq", "percep", "style")}

Judged = Tensor | Features


class SRGANModel(upstream.SRGANModel, SRModel):
    net_d: nn.Module

    def init_training_settings(self) -> None:
        super().init_training_settings()
        self._set_up_step()

    def optimize_parameters(self, current_iter: int) -> None:
        """Computes both gradients before either update, which gives upstream's result."""
        # A subclass with its own step may not need these, so they are refused only here.
        if self.run_config.options.train.compile is True:
            raise UserError("train.compile: the step of a GAN cannot be compiled.")
        if not hasattr(self, "cri_gan"):
            raise UserError("train.gan_opt: this key is required.")
        trains_g = current_iter % self.net_d_iters == 0 and current_iter > self.net_d_init_iters
        self.optimizer_g.zero_grad()
        self.optimizer_d.zero_grad()
        self._outputs: list[Tensor] = []
        totals = sum_losses(
            self.backward_micro_batch(batch, trains_g) for batch in self.micro_batches()
        )
        self.output = torch.cat(self._outputs)
        optimizers = [self.optimizer_g, self.optimizer_d] if trains_g else [self.optimizer_d]
        self._update_weights(totals, optimizers)

    def backward_micro_batch(self, batch: MicroBatch, trains_g: bool = True) -> Losses:
        with self._sync_gradients_if(batch.is_last, self.net_g), torch.set_grad_enabled(trains_g):
            output = autocast_forward(self.net_g, batch.lq, self.dtype)
            fake, real = self._judged(output, batch.gt)
            losses = self._generator_backward(output, fake, real, batch) if trains_g else {}
        self._outputs.append(output.detach())
        with self._sync_gradients_if(False, self.net_d):
            losses |= self._discriminator_backward(real, "real", batch.share)
        with self._sync_gradients_if(batch.is_last, self.net_d):
            losses |= self._discriminator_backward(fake, "fake", batch.share)
        return losses

    def _judged(self, output: Tensor, gt: Tensor) -> list[Judged]:
        """Returns what the discriminator gets of both. Features are made once, for all uses."""
        discriminator = self.get_bare_model(self.net_d)
        if not isinstance(discriminator, ResNetFeatureDiscriminator):
            return [output, gt]
        with torch.autocast(self.device.type, self.dtype, self.dtype != torch.float32):
            return discriminator.features(*map(self._input_range.denormalize, (output, gt)))

    def _generator_backward(
        self, output: Tensor, fake: Judged, real: Judged, batch: MicroBatch
    ) -> Losses:
        criteria = [_on_features(criterion, fake, real) for criterion in self.step_criteria()]
        found = compute_losses(output, criteria, batch)
        losses = {_LOGGED_AS.get(name, name): loss for name, loss in found.items()}
        discriminator = self.get_bare_model(self.net_d).requires_grad_(False)
        try:
            logits = autocast_forward(discriminator, fake, self.dtype)
            losses["l_g_gan"] = self.cri_gan(logits, True, is_disc=False) * batch.share
            self.scaler.scale(torch.stack(list(losses.values())).sum()).backward()
        finally:  # the dry run goes on after a pass that runs out of memory
            discriminator.requires_grad_(True)
        return losses

    def _discriminator_backward(self, judged: Judged, kind: str, share: float) -> Losses:
        judged = judged.detach() if isinstance(judged, Tensor) else [x.detach() for x in judged]
        logits = autocast_forward(self.net_d, judged, self.dtype)
        loss = self.cri_gan(logits, kind == "real", is_disc=True) * share
        self.scaler.scale(loss).backward()
        return {f"l_d_{kind}": loss, f"out_d_{kind}": logits.mean() * share}


def _on_features(criterion: Criterion, fake: Judged, real: Judged) -> Criterion:
    """Lets the feature loss use the features that the discriminator has made, if it has."""
    loss = criterion.loss
    if not isinstance(loss, ResNetFeatureLoss) or criterion.teacher or isinstance(fake, Tensor):
        return criterion
    return criterion._replace(loss=lambda *_: loss.between(fake, cast(Features, real)))
