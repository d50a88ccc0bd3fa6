from django.db import models


class Entry(models.Model):
    entry = models.CharField(max_length=80)

    class Meta:
        db_table = "ledger"
