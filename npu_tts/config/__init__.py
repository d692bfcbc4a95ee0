"""Chooses and checks the serving config for a model and a chip. This package does not import torch."""
