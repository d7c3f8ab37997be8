"""The calls of remote agents. apps/engine/worker/wire.py describes them."""

from django.http import HttpRequest, HttpResponse

from apps.agents.api.http import count_call, endpoint, read_body, reply
from apps.agents.poll import answer_poll, give_back
from apps.agents.processes import forget_process
from apps.engine.worker import wire
from apps.engine.worker.wire import Code, Failure, Poll, Work
from apps.workflows.models import Agent


@endpoint
def poll(request: HttpRequest, agent: Agent) -> HttpResponse:
    return reply(Work, answer_poll(agent, _read_poll(request, agent)))


@endpoint
def sign_off(request: HttpRequest, agent: Agent) -> HttpResponse:
    leaving = _read_poll(request, agent)
    give_back(agent, leaving, keep=leaving.holding or ())
    forget_process(agent, leaving)
    return reply(None, None)


@endpoint
def refuse_unknown(request: HttpRequest, agent: Agent) -> HttpResponse:
    _count_for(agent)
    raise Failure(Code.NOT_FOUND, f"There is no such call. The portal runs Towpath {wire.get_version()}.")


def _read_poll(request: HttpRequest, agent: Agent) -> Poll:
    _count_for(agent)
    found: Poll = wire.decode(Poll, read_body(request, wire.MAX_POLL_BYTES))
    return found


def _count_for(agent: Agent) -> None:
    count_call(f"agent {agent.pk}", "An agent")
