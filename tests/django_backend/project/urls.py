from django.db import connection
from django.http import HttpResponse, StreamingHttpResponse
from django.urls import path

from tests.django_backend.project.store.models import Order

ORDERS = Order.objects.order_by("pk")  # made during the first request, as a view's class attribute is


def notes(request):
    return HttpResponse(",".join(order.note for order in ORDERS.filter()))


async def count(request):
    return HttpResponse(str(await Order.objects.acount()))


def stream(request):
    return StreamingHttpResponse(order.note for order in ORDERS.iterator(chunk_size=1))


def lock(request):
    with connection.cursor() as cursor:
        cursor.execute("select pg_advisory_lock(7)")
    return HttpResponse()


urlpatterns = [path(view.__name__, view) for view in (notes, count, stream, lock)]
