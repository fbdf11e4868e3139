import time

from django.http import JsonResponse
from django.urls import path

from examples.django_shop.catalog.models import Product
from examples.django_shop.orders.models import Order


def orders(request):
    if request.method == "POST":
        product, _ = Product.objects.get_or_create(name=request.POST["product"])
        order = Order.objects.create(product=product, customer=request.POST["customer"])
        time.sleep(0.2)  # the payment service; no connection is held meanwhile
        order.paid = True
        order.save()
        return JsonResponse({"id": order.pk}, status=201)
    return JsonResponse({"paid": list(Order.objects.filter(paid=True).values_list("customer", flat=True))})


urlpatterns = [path("orders", orders)]
