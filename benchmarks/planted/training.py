"""The loop that the planted scripts share. It prints each epoch's seconds."""

import argparse
import time

import torch
from torch import nn, optim


def arguments():
    parser = argparse.ArgumentParser()
    parser.add_argument("photos", help="a folder of class folders of JPEG files")
    parser.add_argument("--epochs", type=int, default=4)
    return parser.parse_args()


def train(loader, features, epochs, model=None):
    # One thread, as a loop has when a GPU does the arithmetic.
    torch.set_num_threads(1)
    model = model or nn.Sequential(nn.Flatten(), nn.Linear(features, 10))
    optimiser = optim.SGD(model.parameters(), lr=0.01)
    for _ in range(epochs):
        began = time.perf_counter()
        for inputs, labels in loader:
            loss = nn.functional.cross_entropy(model(inputs), labels)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
        print(f"epoch: {time.perf_counter() - began}", flush=True)
