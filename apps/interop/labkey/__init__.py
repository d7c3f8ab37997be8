"""Convert LabKey's ETL definitions to workflows. Only `uploads` needs Django."""
