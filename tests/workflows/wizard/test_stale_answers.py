from django.core.files.uploadedfile import SimpleUploadedFile

from apps.connections.models import Allowance, Connection, Upload
from apps.connections.uploads import save_upload
from apps.workflows.connections import delete_connection
from tests.support.cast import LOAD_PRICES, PRICES, apply
from tests.support.pages import client_for
from tests.support.running import run_now


def test_an_upload_that_was_replaced_since_the_question_is_not_deleted(editor):
    upload = save_upload(member=editor, file=SimpleUploadedFile("a.csv", b"id\n1\n"))
    client, url = client_for(editor), f"/t/acme/uploads/{upload.pk}/delete/"
    shown = client.get(url).context["confirmation"]
    save_upload(member=editor, file=SimpleUploadedFile("a.csv", b"id\n2\n"), replace=True)

    assert "has changed since" in client.post(url, {"confirmation": shown}).text
    client.post(url, {"confirmation": client.get(url).context["confirmation"]})
    assert not Upload.objects.exists()


def test_a_new_connection_does_not_inherit_a_watermark_unasked(
    transactional_db, acme, tenant_admin, inbox, warehouse, tmp_path
):
    (inbox / "prices.csv").write_text(PRICES)
    source = LOAD_PRICES.replace("replace}", "append}\n          incremental: {files: true}")
    assert run_now(apply(acme, source)).loaded == 3
    delete_connection(member=tenant_admin, connection=Connection.objects.get(name="inbox"))
    Allowance.objects.create(tenant=acme, kind="folder", value=str(tmp_path))
    form = {"go": "anyway", "name": "inbox", "scheme": "file", "path": f"{tmp_path}/other"}

    assert "former connection inbox" in client_for(tenant_admin).post("/t/acme/new/connection/", form).text
    assert not Connection.objects.filter(name="inbox").exists()
