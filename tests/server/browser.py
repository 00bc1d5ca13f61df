"""Headless Chromium, and the inspector's page in it."""

import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.ui import Select, WebDriverWait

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

    def fill(self, **fields):
        for field, value in fields.items():
            [element] = self.all(f"#{field}")
            element.clear()
            element.send_keys(str(value))

    def add(self, role, text):
        self.all("#add")[0].click()
        Select(self.all(".message select")[-1]).select_by_value(role)
        self.all(".message textarea")[-1].send_keys(text)

    def paste(self, request):
        self.all("#pasted")[0].click()
        self.browser.execute_script("request.value = arguments[0]", request)

    def wait(self):
        [button] = self.all("#send")
        WebDriverWait(self.browser, 180, 0.05).until(
            lambda _: button.get_attribute("aria-disabled") == "false"
        )

    def send(self, tokens=6):
        self.fill(length=tokens, key=self.key)
        self.all("#send")[0].click()
        self.wait()

    def ask(self, prompt, tokens=6):
        self.fill(prompt=prompt)
        self.send(tokens)

    def shows(self, selector):
        return self.all(selector)[0].is_displayed()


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
