"""torchrun, listening on loopback only: `python -m benchmarks.torchrun RANKS MODULE [ARGUMENT...]`."""

import sys

from torch.distributed import run

from easydp.cluster.loopback import LOOPBACK, loopback_store


def main(ranks: str, module: str, *arguments: str) -> None:
    store = loopback_store()
    rendezvous = ["--rdzv-backend=static", f"--master-addr={LOOPBACK}", f"--master-port={store.port}"]
    run.main([f"--nproc-per-node={ranks}", *rendezvous, "--module", module, *arguments])


if __name__ == "__main__":
    main(*sys.argv[1:])
