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
    stages = {}
    for step, needs in SHAPES[name].items():
        stages.setdefault(tuple(needs), []).append(step)
    # A step that runs alone is simply called, which spares it a thread.
    done = []
    for steps in stages.values():
        done += work.map(steps).result() if len(steps) > 1 else [work(*steps)]
    return done


if __name__ == "__main__":
    if "--serve" in sys.argv:
        from prefect import serve

        serve(shape.to_deployment("served"), query_seconds=0.2)
    else:
        answer_calls(shape)
