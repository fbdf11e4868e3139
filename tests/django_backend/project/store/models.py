from django.contrib.contenttypes.fields import GenericForeignKey, GenericRelation
from django.db import models
from django.utils import timezone


class Remark(models.Model):
    content_type = models.ForeignKey("contenttypes.ContentType", models.CASCADE)
    object_id = models.BigIntegerField()
    about = GenericForeignKey()


class Tag(models.Model):
    name = models.TextField()
    remarks = GenericRelation(Remark)


class Order(models.Model):
    note = models.TextField()
    placed = models.DateTimeField(default=timezone.now)
    data = models.JSONField(default=dict)
    plan = models.ForeignKey("plans.Plan", models.DO_NOTHING, null=True, db_constraint=False)
    tags = models.ManyToManyField(Tag)


class Terms(models.Model):
    plan = models.OneToOneField("plans.Plan", models.DO_NOTHING, db_constraint=False)
    order = models.ForeignKey(Order, models.CASCADE, null=True)


class Item(models.Model):
    order = models.ForeignKey(Order, models.CASCADE)
