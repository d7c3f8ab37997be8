import pytest
from cryptography.fernet import Fernet

from apps.connections.mask_keys import load_mask_key
from apps.connections.models import MaskKey
from apps.core.errors import Refused
from apps.engine.errors import StepError
from apps.ops.key_rotation import reencrypt_secrets
from tests.deploy.test_restore import go_back_to, take_backup
from tests.support.cast import apply
from tests.support.running import read_log, run_now
from tests.support.stack import embedded_only

MASKED = """
    name: mirror
    steps:
      - id: shop
        replicate:
          from: {connection: shop}
          to: {connection: warehouse}
          tables:
            customers: {mask: {id: hash, email: null}}
            orders: {mask: {customer: hash}}
"""
FEED = """
    name: feed
    steps:
      - id: load
        copy:
          from: {connection: shop, table: customers}
          to: {connection: warehouse, table: people, mode: merge}
          incremental: {column: id}
"""


def test_masked_tables_join_and_keep_their_hashes_through_a_key_rotation(
    acme, globex, shop, warehouse, settings
):
    workflow = apply(acme, MASKED)
    assert MaskKey.objects.count() == 1
    run = run_now(workflow)
    joined = "SELECT count(*), max(email), max(length(c.id)) FROM orders JOIN customers c ON c.id = customer"
    assert warehouse.query(joined) == [(3, None, 32)]

    new_key = Fernet.generate_key().decode()
    settings.TOWPATH_ENCRYPTION_KEYS = [new_key, *settings.TOWPATH_ENCRYPTION_KEYS]
    reencrypt_secrets()
    settings.TOWPATH_ENCRYPTION_KEYS = [new_key]

    assert run_now(workflow).status == "no_work"
    assert load_mask_key(acme.pk) != load_mask_key(globex.pk)
    assert load_mask_key(acme.pk).hex() not in str(read_log(run))


def test_a_new_mask_on_an_incremental_copy_asks_to_keep_or_reset(acme, shop, warehouse):
    run_now(apply(acme, FEED))

    with pytest.raises(Refused, match="differs in `mask`"):
        apply(acme, FEED + "          mask: {email: null}\n")


@embedded_only
def test_a_backup_holds_the_key_and_a_lost_one_is_replaced_only_on_request(acme, shop, warehouse, settings):
    apply(acme, MASKED)
    settings.TOWPATH_ENCRYPTION_KEYS = list(settings.TOWPATH_ENCRYPTION_KEYS)  # so that no backup holds them
    backup, key = take_backup(), load_mask_key(acme.pk)
    go_back_to(backup)
    assert load_mask_key(acme.pk) == key

    settings.TOWPATH_ENCRYPTION_KEYS = [Fernet.generate_key().decode()]
    with pytest.raises(StepError, match="Restore that encryption key"):
        load_mask_key(acme.pk)
    assert "Masked values of acme will get other hashes" in str(go_back_to(backup, lose_secrets=True))
    assert load_mask_key(acme.pk) != key
