"""The extension agrees with torch's own softsign, on the run's device."""

import importlib
import os

import torch

importlib.import_module("softsign")  # after torch, whose libraries it needs
values = torch.linspace(-9, 9, 1001, device="cuda" if os.environ["ENVBUILD_DEVICE"] == "gpu" else "cpu")
torch.testing.assert_close(torch.ops.softsign.apply(values), torch.nn.functional.softsign(values))
