"""Two processes each cast a flat range of fp32 master weights, cut in the middle of a block."""

import multiprocessing
from typing import Any

import blockscale
import ml_dtypes
import numpy as np
from blockscale import Maxima, Piece, Recipe, Shard
from numpy.typing import NDArray

SHAPE = (300, 1000)
RECIPE = Recipe("nvfp4", columnwise="transposed")


def rank(address: str, elements: NDArray[Any], start: int, peer: Any) -> Piece[NDArray[Any]]:
    shard = Shard(SHAPE, start, model_dtype="bf16")
    with blockscale.Client(address) as client:
        own = client.shard_amax(elements, shard, RECIPE)
        # In a training job, this is an all-reduce by maximum of `own.arrays`.
        if start == 0:
            peer.send(own)
        reduced = Maxima.reduce([own, peer.recv()])
        if start != 0:
            peer.send(own)
        return client.quantize_shard(elements, shard, RECIPE, reduced)


if __name__ == "__main__":
    master = np.random.default_rng(0).standard_normal(SHAPE, np.float32)
    flat, cut = master.reshape(-1), 123_457
    with blockscale.local() as client, multiprocessing.get_context("spawn").Pool(2) as pool:
        left, right = multiprocessing.Pipe()
        ranks = [(client.address, flat[:cut], 0, left), (client.address, flat[cut:], cut, right)]
        joined = client.join(pool.starmap(rank, ranks, chunksize=1))
        whole = client.quantize(master.astype(ml_dtypes.bfloat16), RECIPE)
    same = all(part.tobytes() == whole.parts[name].tobytes() for name, part in joined.parts.items())
    print("the joined shards", "equal" if same else "differ from", "the whole tensor's cast")
