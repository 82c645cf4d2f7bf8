"""A trained proxy that two cores can afford, as a `proxies.kind` of one's own."""

from functools import partial

from torch import Tensor, nn

from experiments.harness.bench import Changes
from mixmin.config.schema import Compute
from mixmin.models.resnet9 import resnet9
from mixmin.training.plain import train_proxy
from mixmin.training.ranks import Ranks
from proxies.network import NetworkProxy

BATCH_SIZE = 32


class _Grey(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return images.mean(dim=1, keepdim=True)


def make(num_labels: int, pixels: int, steps: int) -> NetworkProxy:
    """The ResNet9 of `proxies.kind: network`, on images that are shrunk to `pixels` a side."""
    ranks = Ranks.join(Compute())
    network = nn.Sequential(_Grey(), nn.AdaptiveAvgPool2d(pixels), resnet9(num_labels, in_chans=1, width=16))
    train = partial(train_proxy, steps=steps, seed=0, ranks=ranks, batch_size=BATCH_SIZE)
    return NetworkProxy(network.to(ranks.device), train)


def thumbnail_proxies(steps: int = 300, *, quick: bool) -> Changes:
    args = {"pixels": 4, "steps": min(steps, 2)} if quick else {"pixels": 32, "steps": steps}
    return {"proxies": {"kind": f"{__name__}:make", "args": args}}
