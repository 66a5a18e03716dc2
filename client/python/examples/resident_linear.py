"""A linear layer whose NVFP4 weights stay on the server, with several batches in flight."""

import asyncio

import blockscale
import numpy as np

random = np.random.default_rng(0)
weights = random.standard_normal((1024, 512), np.float32)
bias = random.standard_normal(1024, np.float32)
batches = [random.standard_normal((rows, 512), np.float32) for rows in (1, 16, 200)]


async def main() -> None:
    async with blockscale.AsyncClient.local() as client:
        layer = await client.quantize_resident(weights, "nvfp4")
        outputs = await asyncio.gather(
            *(client.gemm(x, layer, a_recipe="mxfp8", bias=bias, dtype="fp32") for x in batches)
        )
        await client.release(layer)
    for x, y in zip(batches, outputs, strict=True):
        exact = x @ weights.T + bias
        error = np.linalg.norm(y - exact) / np.linalg.norm(exact)
        print(f"{x.shape} -> {y.shape}, relative error {error:.3f}")


asyncio.run(main())
