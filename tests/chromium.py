"""The Chromium that the bridge's and the console's tests drive."""

import os
import shutil
from contextlib import asynccontextmanager

from playwright.async_api import async_playwright

# Each new context would load two pages for the address bar, which takes a second of processor time.
_ADDRESS_BAR = "WebUIOmniboxPopup,WebUIOmniboxAimPopup"
# The flag replaces Playwright's own list. Of that, these would ask other hosts or disturb its control of a page.
_OUTSIDE = "OptimizationHints,NetworkTimeServiceQuerying,PreconnectToSearch,AimEnabled,LensOverlay,MediaRouter"
_CONTROL = "AvoidUnnecessaryBeforeUnloadCheckSync,DestroyProfileOnBrowserClose,HttpsUpgrades,PaintHolding"


@asynccontextmanager
async def open_chromium():
    path = os.environ.get("TOOLBUS_TEST_CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    assert path, "Install Chromium, or set TOOLBUS_TEST_CHROMIUM to its path."
    flags = [f"--disable-features={_ADDRESS_BAR},{_OUTSIDE},{_CONTROL}"]
    async with async_playwright() as driver, await driver.chromium.launch(executable_path=path, args=flags) as browser:
        yield browser
