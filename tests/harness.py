"""Runs a function on 1, 2 or 3 real ranks. The processes are kept between tests; the process group is not."""

import gc
import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from multiprocessing.connection import wait

import torch
import torch.distributed as dist
from torch.distributed.tensor import _redistribute
from torch.distributed.tensor.debug import _clear_sharding_prop_cache

from easydp.parallel import units


class RankPool:
    def __init__(self):
        self.workers = []

    def run(self, world_size, function, *args, device="cpu", timeout=120, **kwargs):
        """Each rank's result, by rank. `function` must be importable."""
        context = multiprocessing.get_context("spawn")
        while len(self.workers) < world_size:
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs,), daemon=True)
            process.start()
            theirs.close()
            self.workers.append((process, ours))
        pipes = [pipe for _, pipe in self.workers[:world_size]]
        results, deadline = {}, time.monotonic() + timeout
        with tempfile.TemporaryDirectory() as folder:
            try:
                for rank, pipe in enumerate(pipes):
                    pipe.send_bytes(pickle.dumps((rank, world_size, device, folder, function, args, kwargs)))
                while waiting := [pipe for pipe in pipes if pipe not in results]:
                    ready = wait(waiting, max(deadline - time.monotonic(), 0))
                    assert ready, f"ranks {[pipes.index(pipe) for pipe in waiting]} hang"
                    for pipe in ready:
                        error, results[pipe] = pickle.loads(pipe.recv_bytes())
                        assert not error, f"rank {pipes.index(pipe)} failed:\n{error}"
            except BaseException:
                self.close()
                raise
        return [results[pipe] for pipe in pipes]

    def close(self):
        for process, _ in self.workers:
            process.kill()
            process.join()
        self.workers = []


def _serve(pipe):
    torch.set_num_threads(1)
    while True:
        rank, world_size, device, folder, function, args, kwargs = pickle.loads(pipe.recv_bytes())
        try:
            os.environ["LOCAL_RANK"] = str(rank)
            if device == "cuda":
                torch.cuda.set_device(rank)
            backend = "nccl" if device == "cuda" else "gloo"
            dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=world_size)
            reply = pickle.dumps((None, function(*args, **kwargs)))
            dist.barrier()
            dist.destroy_process_group()
            _free_the_group()
        except BaseException:
            reply = pickle.dumps((traceback.format_exc(), None))
        pipe.send_bytes(reply)


def _free_the_group():
    """A cached mesh keeps its destroyed group alive, whose socket thread goes on waking 100 times a second."""
    units._meshes.clear()
    _clear_sharding_prop_cache()
    _redistribute.clear_redistribute_planner_cache()
    _redistribute._gen_transform_infos.cache_clear()
    gc.collect()
    gc.freeze()  # what is left is mostly modules, which the next collection then need not search
