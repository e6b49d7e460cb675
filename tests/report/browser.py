import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from tests.support.needs import need


@contextmanager
def open_page(width, *, offline=False):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    need(chromium, "chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        try:
            page = browser.new_context(viewport={"width": width, "height": 900}, offline=offline).new_page()
            page.set_default_timeout(180_000)
            yield page
        finally:
            browser.close()
