"""timm's published ResNet-18 in models/resnet18.json, against the same network as a PyTorch module."""

import json

import numpy as np
import pytest
import torch
import weight_files as files
import wick
from torch import nn
from torch.nn import functional

torch.set_num_threads(1)  # more only wait for each other beside other tests
MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], dtype=torch.float64)


class Block(nn.Module):
    def __init__(self, inputs, width):
        super().__init__()
        stride = width // inputs
        self.conv1, self.bn1 = nn.Conv2d(inputs, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width)
        narrowing = [nn.Conv2d(inputs, width, 1, stride, bias=False), nn.BatchNorm2d(width)]
        self.downsample = nn.Sequential(*narrowing if stride > 1 else [])

    def forward(self, x):
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


class ResNet18(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.bn1, self.fc = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64), nn.Linear(512, 1000)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(Block(max(64, width // 2), width), Block(width, width)) for width in [64, 128, 256, 512]
        )

    def forward(self, pixels):
        x = ((torch.from_numpy(pixels).double() / 255 - MEAN) / STD).movedim(-1, 1).to(self.fc.weight.dtype)
        x = functional.max_pool2d(self.bn1(self.conv1(x)).relu(), 3, 2, 1)
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))


def pictures(random, count, size):
    """Smooth patches of colour with some grain, as bytes."""
    coarse = torch.from_numpy(random.uniform(0, 235, (count, 3, 6, 6)))
    smooth = functional.interpolate(coarse, size, mode="bilinear").movedim(1, -1).numpy()
    return np.ascontiguousarray(smooth + random.uniform(0, 20, smooth.shape), np.uint8)


@pytest.fixture(scope="module")
def weights():
    return files.published("timm/resnet18.a1_in1k", "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612")


def both(weights, precision="f32", frozen_norms=False):
    text = (wick.ROOT / "models/resnet18.json").read_text()
    description = json.loads(text.replace('"batchnorm"', f'"batchnorm", "frozen": {json.dumps(frozen_norms)}'))
    model, module = wick.Model(description, precision), ResNet18()
    files.load(model, weights)
    module.load_state_dict(files.read(weights, aligned=False))
    for norm in module.modules():
        if frozen_norms and isinstance(norm, nn.BatchNorm2d):
            norm.eval().requires_grad_(False)
    return model, module.double() if precision == "f64" else module


def test_logits(weights):
    model, module = both(weights)
    pixels = pictures(np.random.default_rng(0), 2, 224)
    wanted = module.eval()(pixels).detach().numpy()
    error = np.abs(model.predict({"x": pixels}) - wanted).max() / np.abs(wanted).max()
    print(f"the logits differ by {error:.1e}")
    assert error < 1e-4


# Statistics of so small a batch magnify rounding until PyTorch's float32 loses track of its own float64. So float32
# trains with frozen norms, as is usual for small batches, and float64 with live ones.
@pytest.mark.parametrize(("precision", "frozen_norms", "limit"), [("f32", True, 1e-3), ("f64", False, 1e-7)])
def test_the_loss_follows_for_20_steps_of_fine_tuning(weights, precision, frozen_norms, limit):
    model, module = both(weights, precision, frozen_norms)
    random, optimizer = np.random.default_rng(0), torch.optim.SGD(module.parameters(), 0.001, 0.9)
    pixels, labels = pictures(random, 4, 40), random.integers(1000, size=4)
    got, wanted = [], []
    for _ in range(20):
        optimizer.zero_grad()
        loss = functional.cross_entropy(module(pixels), torch.from_numpy(labels))
        loss.backward()
        optimizer.step()
        got.append(model.step({"x": pixels, "y": labels}))
        wanted.append(loss.item())
    gap = np.abs(np.array(got) / wanted - 1).max()
    print(f"the loss goes from {wanted[0]:.3f} to {wanted[-1]:.3f}, and differs by at most {gap:.1e}")
    assert gap < limit and wanted[-1] < 0.8 * wanted[0]
