"""Chromium, which reaches nothing but files and this machine's loopback address."""

import os
import shutil
from contextlib import contextmanager


@contextmanager
def browser_page(width, height):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"),
            chromium_sandbox=os.geteuid() != 0,
            args=["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"],
        )
        yield browser.new_page(viewport={"width": width, "height": height})
