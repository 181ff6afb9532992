"""The bridge of compose.yaml: a page with an `orders` component may look up and refund orders."""

import os
from pathlib import Path

from toolbus.bridge import Bridge, Catalog

catalog = Catalog()
catalog.add("orders", "look_up", server_tool="lookup_order")
catalog.add("orders", "refund", server_tool="refund_order")

bridge = Bridge(catalog, secret=Path(os.environ["BRIDGE_SECRET_FILE"]).read_text().strip())
