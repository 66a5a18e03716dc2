"""Quantizes a layer's weights to each format, and shows what that costs in size and error."""

import blockscale
import ml_dtypes
import numpy as np
from blockscale import Recipe

weights = np.random.default_rng(0).normal(0, 0.02, (1536, 576)).astype(ml_dtypes.bfloat16)
recipes = [
    Recipe("mxfp8"),
    Recipe("fp8-block", block="128x128", like="deepgemm"),
    Recipe("mxfp4"),
    Recipe("nvfp4", scale_layout="swizzled"),
]

with blockscale.local() as client:
    for recipe in recipes:
        quantized = client.quantize(weights, recipe)
        error = client.dequantize(quantized, "fp32") - weights
        relative = np.linalg.norm(error) / np.linalg.norm(weights.astype(np.float32))
        bits = 8 * quantized.nbytes / weights.size
        print(f"{recipe.format:10} {bits:.2f} bits a weight, relative error {relative:.3f}")
