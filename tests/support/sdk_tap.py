"""A tap built on singer-sdk. It reads `orders` from a JSON Lines file, and has `lines` as their child."""

import json
from decimal import Decimal
from pathlib import Path

from singer_sdk import Stream, Tap
from singer_sdk import typing as th


class Orders(Stream):
    name = "orders"
    primary_keys = ("id",)
    replication_key = "updated_at"
    schema = th.PropertiesList(
        th.Property("id", th.IntegerType, required=True),
        th.Property("customer", th.StringType),
        th.Property("total", th.DecimalType),
        th.Property("is_paid", th.BooleanType),
        th.Property("due", th.DateType),
        th.Property("updated_at", th.DateTimeType),
        th.Property("skus", th.ArrayType(th.StringType)),
    ).to_dict()

    def get_records(self, context):
        since = self.get_starting_replication_key_value(context) or ""
        self.logger.info("Signing in with %s", self.config["api_key"])
        with Path(self.config["file"]).open() as file:
            for line in file:
                if (order := json.loads(line, parse_float=Decimal))["updated_at"] >= since:
                    yield order

    def generate_child_contexts(self, record, context):
        if self.has_selected_descendents:
            yield {"order_id": record["id"], "skus": record["skus"]}


class Lines(Stream):
    name = "lines"
    parent_stream_type = Orders
    primary_keys = ("order_id", "sku")
    state_partitioning_keys = ()
    schema = th.PropertiesList(
        th.Property("order_id", th.IntegerType), th.Property("sku", th.StringType)
    ).to_dict()

    def get_records(self, context):
        return ({"order_id": context["order_id"], "sku": sku} for sku in context["skus"])


class TapShop(Tap):
    name = "tap-shop"
    config_jsonschema = th.PropertiesList(
        th.Property("file", th.StringType, required=True),
        th.Property("api_key", th.StringType, required=True, secret=True),
    ).to_dict()

    def discover_streams(self):
        return [Orders(self), Lines(self)]


if __name__ == "__main__":
    TapShop.cli()
