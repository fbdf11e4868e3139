from django.db import models


class Product(models.Model):
    """In the central database: all tenants sell the same things."""

    name = models.TextField(unique=True)
