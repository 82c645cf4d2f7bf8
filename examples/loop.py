"""DP-SGD for each patient, in your own training loop. Run it with `python examples/loop.py`."""

import torch
from torch import nn

import mixmin


def made_up_admissions(count):
    inputs = torch.randn(count, 20)
    return {"inputs": inputs, "readmitted": (inputs[:, :3].sum(1) + torch.randn(count) > 0).long()}


def loss(model, batch):
    return nn.functional.cross_entropy(model(batch["inputs"]), batch["readmitted"], reduction="none")


admissions = made_up_admissions(6000)
patient_ids = [f"patient {number}" for number in torch.randint(2000, (6000,)).tolist()]

model = nn.Sequential(nn.Linear(20, 32), nn.Tanh(), nn.Linear(32, 2))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

training = mixmin.DPSGD(
    model,
    loss,
    admissions,
    units=patient_ids,
    epsilon=1,
    delta=1e-5,
    steps=100,
    sample_rate=0.1,
    num_units=2000,
    name="example admissions",
)
for _ in training:  # Each step leaves one noisy gradient in .grad.
    optimizer.step()

statement, test = training.statement(), made_up_admissions(2000)
accuracy = (model(test["inputs"]).argmax(1) == test["readmitted"]).float().mean()
print(f"ε = {statement['epsilon']:g} at δ = {statement['delta']:g}; accuracy {accuracy:.3f}")
