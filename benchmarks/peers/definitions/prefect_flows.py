import sys

from prefect import flow, task
from prefect.cache_policies import NO_CACHE
from workload import SHAPES, answer_calls, select_one


@task(task_run_name="{step}", cache_policy=NO_CACHE)
def work(step):
    select_one()
    return step


@flow
def shape(name):
    # For steps this short, calling each in turn is quicker than submitting them to threads.
    return [work(step) for step in SHAPES[name]]


if __name__ == "__main__":
    if "--serve" in sys.argv:
        from prefect import serve

        serve(shape.to_deployment("served"), query_seconds=0.2)
    else:
        answer_calls(shape)
