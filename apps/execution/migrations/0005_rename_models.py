from django.db import migrations


class Migration(migrations.Migration):
    """The tables keep their names, and no backup holds either."""

    dependencies = [("execution", "0004_mark_upgraded_site")]

    operations = [
        migrations.SeparateDatabaseAndState(
            state_operations=[
                migrations.RenameModel("Errand", "RpcRequest"),
                migrations.AlterModelTable("RpcRequest", "execution_errand"),
                migrations.RenameModel("Pulse", "ProcessHeartbeat"),
                migrations.AlterModelTable("ProcessHeartbeat", "execution_pulse"),
            ]
        )
    ]
