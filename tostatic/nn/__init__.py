"""Layers of neural networks, written in plain NumPy."""

from ..optim import ClipGradByGlobalNorm
from . import functional
from .attention import MultiHeadAttention
from .basic import GELU, Dropout, Embedding, LayerNorm, Linear, ReLU, Sigmoid, Tanh
from .layer import Layer, LayerList, Sequential
from .recurrent import GRU, LSTM
from .vision import AvgPool2D, BatchNorm2D, Conv2D, MaxPool2D

__all__ = [
    "AvgPool2D",
    "BatchNorm2D",
    "ClipGradByGlobalNorm",
    "Conv2D",
    "Dropout",
    "Embedding",
    "GELU",
    "GRU",
    "LSTM",
    "Layer",
    "LayerList",
    "LayerNorm",
    "Linear",
    "MaxPool2D",
    "MultiHeadAttention",
    "ReLU",
    "Sequential",
    "Sigmoid",
    "Tanh",
    "functional",
]
