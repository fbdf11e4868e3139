from django.db import models
from django.utils import timezone


class Tag(models.Model):
    name = models.TextField()


class Order(models.Model):
    note = models.TextField()
    placed = models.DateTimeField(default=timezone.now)
    data = models.JSONField(default=dict)
    plan = models.ForeignKey("plans.Plan", models.DO_NOTHING, null=True, db_constraint=False)
    tags = models.ManyToManyField(Tag)


class Item(models.Model):
    order = models.ForeignKey(Order, models.CASCADE)
