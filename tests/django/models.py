"""The models that the versions helpers and the results are tested with."""

import contextlib
import uuid

from django.db import connections, models
from django.db.models import F

from tests.shops.djangoshop import harness


class Base(models.Model):
    class Meta:
        abstract = True
        app_label = "djangoshop"


class ReversedField(models.CharField):
    """Stands for a field that encrypts."""

    def get_db_prep_value(self, value, connection, prepared=False):
        return value and value[::-1]

    def from_db_value(self, value, expression, connection):
        return value and value[::-1]


class Account(Base):
    id = models.AutoField(primary_key=True)
    name = models.CharField(max_length=20, unique=True, null=True, db_column="Full Name")
    balance = models.IntegerField(default=100)
    password = models.CharField(max_length=40)
    version = models.IntegerField(default=1)
    created = models.DateTimeField(auto_now_add=True)
    updated = models.DateTimeField(auto_now=True)

    class Meta(Base.Meta):
        db_table = "Bank Accounts"


class OpenAccounts(models.Manager):
    def get_queryset(self):
        return super().get_queryset().filter(balance__gt=0)


class OpenAccount(Account):
    objects = OpenAccounts()

    class Meta(Base.Meta):
        proxy = True


class Savings(Account):
    rate = models.IntegerField(default=2)
    stage = models.IntegerField(default=0)

    class Meta(Base.Meta):
        pass


class Status(models.TextChoices):
    NEW = "new"
    PAID = "paid"
    SHIPPED = "shipped"


class Order(Base):
    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    account = models.ForeignKey(Account, models.CASCADE, null=True)
    status = models.CharField(max_length=10, choices=Status, default=Status.NEW)
    step = ReversedField(max_length=10, default="first")
    price = models.DecimalField(max_digits=8, decimal_places=2, null=True)
    due = models.DateTimeField(null=True)
    day = models.DateField(null=True)
    wait = models.DurationField(null=True)
    extra = models.JSONField(default=dict)
    scan = models.BinaryField(null=True)
    is_gift = models.BooleanField(default=False)
    invoice = models.FileField()
    items = models.IntegerField(db_default=3)
    double = models.GeneratedField(
        expression=F("items") * 2, output_field=models.IntegerField(), db_persist=True
    )
    version = models.IntegerField(default=1)


class Seat(Base):
    pk = models.CompositePrimaryKey("row", "number")
    row = models.CharField(max_length=2)
    number = models.IntegerField()
    guest = models.CharField(max_length=20)


class Token(Base):
    key = models.CharField(max_length=40, primary_key=True)
    account = models.OneToOneField(Account, models.CASCADE)


class Branch(Account):
    """Its key is apart from its parent's."""

    code = models.IntegerField(primary_key=True)

    class Meta(Base.Meta):
        pass


@contextlib.contextmanager
def database(url, **settings):
    """Points the default alias at an empty database, and makes the tables there."""
    with harness.database(url, **settings) as connection:
        with connection.schema_editor() as editor:
            for model in (Account, Savings, Order, Seat, Token, Branch):
                editor.create_model(model)
        yield connection


def clear():
    with connections["default"].cursor() as cursor:
        for model in (Token, Seat, Order, Savings, Account):
            cursor.execute(f"DELETE FROM {cursor.db.ops.quote_name(model._meta.db_table)}")
