"""torchrun on loopback only: `python -m benchmarks.torchrun RANKS MODULE [ARGUMENT ...]`."""

import socket
import sys

from torch.distributed import TCPStore, run

HOST = "127.0.0.1"


def main(ranks: str, module: str, *arguments: str) -> None:
    # torchrun's own store would listen on every interface. It joins a multi-tenant one on the same port.
    listener = socket.create_server((HOST, 0))
    port = listener.getsockname()[1]
    _store = TCPStore(
        HOST,
        port,
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
    )
    rendezvous = ["--rdzv-backend=static", f"--master-addr={HOST}", f"--master-port={port}"]
    run.main([f"--nproc-per-node={ranks}", *rendezvous, "--module", module, *arguments])


if __name__ == "__main__":
    main(*sys.argv[1:])
