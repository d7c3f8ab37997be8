from airflow.providers.standard.operators.python import PythonOperator
from airflow.sdk import DAG, get_parsing_context
from workload import SHAPES, select_one

# Each task reads this file again, and should not pay for the other DAGs.
wanted = get_parsing_context().dag_id

for name, steps in SHAPES.items():
    if wanted in (None, name):
        with DAG(name, schedule=None):
            tasks = {step: PythonOperator(task_id=step, python_callable=select_one) for step in steps}
            for step, needs in steps.items():
                tasks[step].set_upstream([tasks[need] for need in needs])
