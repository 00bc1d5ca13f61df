"""Headless Chromium, and the inspector's page in it."""

import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.ui import WebDriverWait

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
DRIVER = shutil.which("chromedriver")
needs_chromium = pytest.mark.skipif(
    not (CHROMIUM and DRIVER), reason="Chromium and chromedriver are not installed"
)

MARKUP = '<img src=x onerror="document.title=1"><script>document.title=1</script>'


class Page:
    def __init__(self, browser, key):
        self.browser, self.key = browser, key

    def all(self, selector):
        return self.browser.find_elements(By.CSS_SELECTOR, selector)

    def text(self, selector):
        return "".join(element.get_property("textContent") for element in self.all(selector))

    def titles(self, selector):
        return [element.get_property("textContent") for element in self.all(selector)]

    def ask(self, prompt, tokens=6):
        for field, value in {"prompt": prompt, "length": tokens, "key": self.key}.items():
            [element] = self.all(f"#{field}")
            element.clear()
            element.send_keys(str(value))
        [button] = self.all("#send")
        button.click()
        WebDriverWait(self.browser, 180).until(lambda _: button.is_enabled())


def chromium():
    options = webdriver.ChromeOptions()
    options.binary_location = CHROMIUM
    for flag in (
        "--headless=new",
        "--no-sandbox",
        "--disable-dev-shm-usage",
        "--window-size=1240,1240",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
    ):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    return webdriver.Chrome(options, webdriver.ChromeService(DRIVER))
