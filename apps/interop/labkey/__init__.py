"""Converting LabKey's ETL definitions to workflows. Only `api` and `page` need Django."""
