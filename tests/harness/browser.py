import os

from selenium import webdriver

from tests.harness.processes import program


def chromium(profile):
    options = webdriver.ChromeOptions()
    options.binary_location = program("chromium")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    for flag in [
        *flags.split(),
        "disable-component-update",
        "disable-sync",
        "disable-dev-shm-usage",
        "no-proxy-server",
        f"user-data-dir={profile}",
        "window-size=1160,1000",
    ]:
        options.add_argument(f"--{flag}")
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")  # it won't start as root otherwise
    return webdriver.Chrome(options, webdriver.ChromeService(program("chromedriver")))
