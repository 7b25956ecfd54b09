"""Where the Triton tests run: on the GPU if there is one, and otherwise in the interpreter."""

import pytest
import torch

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
needs_card = pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
