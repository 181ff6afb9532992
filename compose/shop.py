"""The worker of compose.yaml: the demo's shop, on a database that all its copies share."""

import fcntl
import os
from pathlib import Path

from toolbus.demo.shop import Shop, shop_worker

shop = Shop(Path(os.environ["SHOP_DATABASE"]))
with shop.path.with_suffix(".lock").open("w") as lock:
    fcntl.flock(lock, fcntl.LOCK_EX)
    if not shop.path.exists():
        shop.create()

worker = shop_worker(shop)
