import os

from django.core.wsgi import get_wsgi_application

from forebay.django import get_pool
from forebay.wsgi import TenantMiddleware, from_header

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "examples.django_shop.settings")

# Anyone can send a header. In production a gateway sets it, or the shop checks it against the user.
application = TenantMiddleware(get_wsgi_application(), pool=get_pool(), tenant=from_header("x-tenant"))
