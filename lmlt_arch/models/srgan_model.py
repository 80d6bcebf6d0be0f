"""The step of BasicSR's `SRGANModel`, with all that ours has but compiling."""

from typing import Any

import torch
from basicsr.models.srgan_model import SRGANModel
from torch import Tensor, nn

from lmlt_arch.common.errors import UserError
from lmlt_arch.models.objective import Losses, autocast_output, losses_of
from lmlt_arch.models.sr_model import TunedSRModel

_LOGGED_AS = {f"l_{name}": f"l_g_{name}" for name in ("pix", "freq", "percep", "style")}


class TunedSRGANModel(SRGANModel, TunedSRModel):
    net_d: nn.Module

    def init_training_settings(self) -> None:
        super().init_training_settings()
        self._prepare_step()

    def optimize_parameters(self, current_iter: int) -> None:
        """Upstream's updates, after both gradients: neither depends on the other's update."""
        # Only the trial step shows whether a subclass comes here, so the refusals stand here.
        if self.opt["train"]["compile"]:
            raise UserError("train.compile: the step of a GAN cannot be compiled.")
        if not hasattr(self, "cri_gan"):
            raise UserError("train.gan_opt: this key is required.")
        self.took_our_step = True
        g_learns = current_iter % self.net_d_iters == 0 and current_iter > self.net_d_init_iters
        self.optimizer_g.zero_grad()
        self.optimizer_d.zero_grad()
        totals: Losses = {}
        outputs = []
        for part in self.tuned_step_parts():
            last, share = part.stop >= len(self.lq), len(self.lq[part]) / len(self.lq)
            with self._synced_if(last, self.net_g), torch.set_grad_enabled(g_learns):
                output = autocast_output(self.net_g, self.lq[part], self.dtype)
                found = self._teach_generator(output, part, share) if g_learns else {}
            outputs.append(output.detach())
            with self._synced_if(False, self.net_d):
                found |= self._teach_discriminator(self.gt[part], "real", share)
            with self._synced_if(last, self.net_d):
                found |= self._teach_discriminator(outputs[-1], "fake", share)
            totals = {name: totals.get(name, 0) + v.detach() for name, v in found.items()}
        self.output = torch.cat(outputs)
        self._finish_tuned_step(totals, [self.optimizer_g] * g_learns + [self.optimizer_d])

    def _teach_generator(self, output: Tensor, part: slice, share: float) -> Losses:
        taught = self.teacher_outputs(part)
        found = losses_of(output, self.step_criteria(), self.gt[part], taught, share)
        losses = {_LOGGED_AS.get(name, name): loss for name, loss in found.items()}
        discriminator: Any = self.get_bare_model(self.net_d).requires_grad_(False)
        verdict = autocast_output(discriminator, output, self.dtype)
        losses["l_g_gan"] = self.cri_gan(verdict, True, is_disc=False) * share
        self.scaler.scale(torch.stack(list(losses.values())).sum()).backward()
        discriminator.requires_grad_(True)
        return losses

    def _teach_discriminator(self, images: Tensor, kind: str, share: float) -> Losses:
        verdict = autocast_output(self.net_d, images, self.dtype)
        loss = self.cri_gan(verdict, kind == "real", is_disc=True) * share
        self.scaler.scale(loss).backward()
        return {f"l_d_{kind}": loss, f"out_d_{kind}": verdict.mean() * share}
