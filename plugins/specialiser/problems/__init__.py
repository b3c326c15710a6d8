"""Layers with weights as the products that the kernels compute, and their constants. No GPU or tile changes these."""
