import sys

import dagster as dg
from workload import SHAPES, answer_calls, select_one


# With Nothing in and out, no value is stored between ops.
@dg.op(ins={"after": dg.In(dg.Nothing)}, out=dg.Out(dg.Nothing))
def work():
    select_one()


def make_job(name, steps):
    @dg.job(name=name)
    def job():
        done = {}
        for step, needs in steps.items():
            after = {"after": done[needs[0]]} if needs else {}
            done[step] = work.alias(step)(**after)

    return job


JOBS = {name: make_job(name, steps) for name, steps in SHAPES.items()}
defs = dg.Definitions(jobs=JOBS.values())

if __name__ == "__main__":
    instance = dg.DagsterInstance.get() if "--record" in sys.argv else None

    def call(name):
        quiet = {"loggers": {"console": {"config": {"log_level": "WARNING"}}}}
        result = JOBS[name].execute_in_process(quiet, instance=instance)
        return [event.step_key for event in result.get_step_success_events()]

    answer_calls(call)
