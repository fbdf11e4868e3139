"""A project for the tests. Django's settings are global, so it runs in processes of its own."""

import json
import os
from urllib.parse import urlsplit

server = urlsplit(os.environ["PROJECT_URL"])
NAME = server.path[1:]
LOGIN = {"HOST": server.hostname, "PORT": server.port, "USER": server.username, "PASSWORD": server.password}
POOL = {"max_connections": 5, "acquire_timeout": 2}
DATABASES = {
    "default": {"ENGINE": "forebay.django", "NAME": NAME + "_{tenant}", "OPTIONS": {"pool": POOL}, **LOGIN},
    "central": {"ENGINE": "forebay.django", "NAME": NAME, **LOGIN},
}
if os.environ.get("PROJECT_LAYOUT") == "schemas":
    DATABASES["default"]["NAME"] = NAME
    POOL["schema"] = ["t_{tenant}", "public"]
DATABASES["default"].update(json.loads(os.environ.get("PROJECT_DATABASE", "{}")))

INSTALLED_APPS = [
    *(f"django.contrib.{app}" for app in ("contenttypes", "auth", "sessions", "sites", "postgres")),
    "forebay.django",
    "tests.django_backend.project.plans",
    "tests.django_backend.project.store",
]
FOREBAY_SHARED_APPS = ["plans"]
ROOT_URLCONF = "tests.django_backend.project.urls"
ALLOWED_HOSTS = ["*"]
SITE_ID = 1
SECRET_KEY = "for tests"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
globals().update(json.loads(os.environ.get("PROJECT_SETTINGS", "{}")))
