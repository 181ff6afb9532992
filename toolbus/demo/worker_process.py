"""One process of the shop's worker. Its argument is the database, and it lives only while its input stays open."""

import os
import sys
import threading
from pathlib import Path

from toolbus.cli.service import Service, run_service
from toolbus.demo.shop import Shop, shop_worker


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


async def _start(service: Service) -> str:
    await service.enter(shop_worker(Shop(Path(sys.argv[1]))).serve())
    return "worker shop"


if __name__ == "__main__":
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    run_service(_start)
