"""A shop's web API, with nested orders and a request for each order's refunds."""

import re
from contextlib import contextmanager

from tests.support.web import serve_pages


def make_order(number, *skus):
    items = [
        {"sku": sku, "price": {"amount": 12.5, "currency": "EUR"}, "taxes": [{"rate": 0.2}]} for sku in skus
    ]
    customer = {"id": f"c{number}", "email": f"c{number}@example.com", "address": {"city": "Bath"}}
    return {
        "id": number,
        "updated_at": f"2024-03-{number:02}T09:00:00Z",
        "customer": customer,
        "items": items,
    }


@contextmanager
def serve_shop():
    """Its `orders` can be changed."""
    with serve_pages() as server:
        server.orders = [make_order(1, "rope", "windlass"), make_order(2), make_order(3, "fender")]

        def answer(query):
            if found := re.search(r"/orders/(\d+)/refunds", server.current.path):
                refunds = [{"id": f"r{n}", "amount": n} for n in range(int(found[1]) - 1)]
                return {"refunds": refunds[int(query.get("offset", 0)) :][:1], "total": len(refunds)}
            orders = [one for one in server.orders if one["updated_at"] > query.get("updated_since", "")]
            at = int(query.get("cursor", "c0")[1:])
            return {
                "data": orders[at:][:2],
                "meta": {"next_cursor": f"c{at + 2}" if orders[at + 2 :] else None},
            }

        server.answer = answer
        yield server
