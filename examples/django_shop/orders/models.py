from django.db import models


class Order(models.Model):
    """In each tenant's database."""

    product = models.ForeignKey("catalog.Product", models.DO_NOTHING, db_constraint=False)
    customer = models.TextField()
    paid = models.BooleanField(default=False)
