import os
import secrets
from urllib.parse import urlsplit

server = urlsplit(os.environ["SHOP_DATABASE_URL"])
LOGIN = {"HOST": server.hostname, "PORT": server.port, "USER": server.username, "PASSWORD": server.password}

DATABASES = {
    "default": {
        "ENGINE": "forebay.django",
        "NAME": "shop_{tenant}",
        "OPTIONS": {"pool": {"max_connections": 5}},
        **LOGIN,
    },
    "central": {"ENGINE": "forebay.django", "NAME": "shop", **LOGIN},
}
INSTALLED_APPS = ["forebay.django", "examples.django_shop.catalog", "examples.django_shop.orders"]
FOREBAY_SHARED_APPS = ["catalog"]

ROOT_URLCONF = "examples.django_shop.urls"
ALLOWED_HOSTS = ["127.0.0.1"]
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
SECRET_KEY = secrets.token_hex()  # the shop signs nothing
