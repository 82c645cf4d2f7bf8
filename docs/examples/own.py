"""A model and a proxy of your own. In a config:

model: {name: "own.py:perceptron", image_size: 8, args: {in_chans: 1, size: 8}}
proxies: {kind: "own.py:ClassMeans"}

The model's code is shipped with its weights, so keep it free of secrets and of imports from your own code.
"""

import numpy as np
from torch import nn


def perceptron(num_classes, in_chans, size, hidden=32):
    """Takes [records, channels, size, size] pixels from -1 to 1, and gives a logit for each class."""
    return nn.Sequential(
        nn.Flatten(), nn.Linear(in_chans * size**2, hidden), nn.GELU(), nn.Linear(hidden, num_classes)
    )


class ClassMeans:
    """Scores an image by how far it lies towards the mean of a label's positives. mixmin calibrates the
    scores."""

    def __init__(self, num_labels):
        self.num_labels = num_labels

    def fit(self, inputs, labels):
        """`inputs[rows]` gives pixels from 0 to 255.

        `labels` is [records, labels] of 1, 0, or -1 for unknown.
        """
        pixels = inputs[np.arange(len(inputs))].reshape(len(inputs), -1) / 255
        positive, negative = (
            (labels == value) / np.maximum((labels == value).sum(axis=0), 1) for value in (1, 0)
        )
        self.directions = pixels.T @ (positive - negative)

    def scores(self, batch):
        """[records, labels]. A record's scores must not depend on the rest of the batch."""
        return batch.reshape(len(batch), -1) / 255 @ self.directions

    def state_dict(self):
        return {"directions": self.directions}

    def load_state_dict(self, state):
        self.directions = state["directions"]
