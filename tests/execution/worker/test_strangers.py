"""A remote agent can name any table, so its work and a tenant that it was not granted ignore each other."""

import random
from contextlib import suppress
from itertools import count

import pytest

from apps.engine.endpoints import Endpoint
from apps.engine.job import Settlement, Table
from apps.engine.monitor import Counts
from apps.engine.worker.endings import Ended, Ending, Progress
from apps.engine.worker.portal import ClaimLost
from apps.execution.worker.dispatch import claim_node
from apps.execution.worker.execute import record_ending
from apps.execution.worker.node_portal import NodePortal
from apps.locks.models import Lock
from apps.locks.waits import find_holders
from apps.nodes.models import Node
from apps.workflows.targets import find_other_writer
from tests.support.boundary import add_remote_agent
from tests.support.cast import apply, connect, reload
from tests.support.dbt import install_stand_in
from tests.support.running import start

pytestmark = pytest.mark.django_db(transaction=True)

TABLE = Table("postgresql:1/dw/t", "dw: t", name="dw: t")
COPY = "copy: {from: {connection: dw, table: s}, to: {connection: dw, table: t}}"
NAMES = count()


@pytest.fixture(autouse=True)
def site(acme, globex):
    """The agent `narrow` is open to acme, and `wide` to both tenants."""
    add_remote_agent("narrow", acme)
    add_remote_agent("wide", acme, globex)
    for tenant in (acme, globex):
        connect(tenant, "dw", "postgresql://user@127.0.0.1:1/dw")


def claim(agent):
    return (node := claim_node(agent)) and NodePortal(node, is_remote=agent != "default")


def begin(tenant, agent, step=COPY):
    start(apply(tenant, f"name: w{next(NAMES)}\nagent: {agent}\nsteps: [{{id: a, {step}}}]"))
    return claim(agent)


def takes(portal, table=TABLE):
    with suppress(ClaimLost):
        portal.take_locks([table])
        return True
    return False


def succeed(portal):
    record_ending(portal, Ending(Ended.FINISHED, Progress(Counts(received=1, loaded=1))))


def test_locks_exclude_exactly_those_that_are_no_strangers(acme, globex):
    places = [(acme, "default"), (acme, "narrow"), (acme, "wide"), (globex, "default"), (globex, "wide")]
    chance, queue, holders = random.Random(1), [], {}

    def meet(one, other):
        return one.tenant_id == other.tenant_id or "narrow" not in (one.agent, other.agent)

    for _ in range(40):
        if holders and (len(queue) > 4 or chance.random() < 0.4):
            succeed(portal := holders.pop(chance.choice(sorted(holders))))
            queue.remove(portal.node)
            asking = [woken for agent in ("default", "narrow", "wide") if (woken := claim(agent))]
        else:
            asking = [begin(*chance.choice(places))]
            queue.append(asking[0].node)
        holders |= {portal.node.pk: portal for portal in asking if takes(portal)}

        ahead = {node.pk: [one for one in queue[:at] if meet(one, node)] for at, node in enumerate(queue)}
        assert holders.keys() == {pk for pk, others in ahead.items() if not others}
        locks = Lock.objects.filter(state="waiting")
        shown = find_holders(None, locks)
        assert all(shown[lock.pk].holder == ahead[lock.node_id][0].run for lock in locks)


@pytest.mark.parametrize(("agent", "are_known"), [("narrow", False), ("wide", True)])
def test_loads_are_known_only_between_those_that_are_no_strangers(acme, globex, agent, are_known):
    for place in (acme, agent), (globex, "default"):
        portal = begin(*place)
        assert takes(portal)
        succeed(portal)

    assert ("globex" in begin(acme, agent).find_loaders([TABLE], [])) is are_known
    assert ("acme" in begin(globex, "default").find_loaders([TABLE], [])) is are_known
    assert bool(begin(acme, agent).find_shared_tables([TABLE])) is are_known
    assert bool(find_other_writer(portal.node.workflow, {})) is are_known


@pytest.mark.parametrize(("agent", "is_free"), [("narrow", True), ("wide", False)])
def test_a_stranger_s_dbt_claim_stops_nobody(acme, globex, settings, tmp_path, agent, is_free):
    settings.TOWPATH_PROGRAMS, step = install_stand_in(tmp_path, {}), "dbt: {project: shop, connection: dw}"

    assert begin(acme, agent, step).claim_models(TABLE)
    assert begin(globex, "default", step).claim_models(TABLE) is is_free
    assert begin(acme, agent, step).claim_models(TABLE)


@pytest.mark.parametrize(("agent", "is_told"), [("narrow", False), ("wide", True)])
def test_an_agent_has_no_say_in_another_tenant_s_unknown_outcome(acme, globex, agent, is_told):
    lost = begin(globex, "default")
    assert takes(lost)
    Lock.objects.update(state=Lock.State.UNSETTLED)
    Node.objects.update(status="error", lease_until=None)
    portal = begin(acme, agent)

    assert portal.take_locks([TABLE]) == [lost.node.claim] * is_told
    portal.record_settlement(lost.node.claim, Settlement("done"))

    assert (reload(lost.node).status, lost.node.locks.count()) == ("error", 1)


@pytest.mark.parametrize(
    ("key", "path", "is_its_own"),
    [
        ("sqlite:/data/dw.db", "/data/dw.db", True),
        ("file:///in/a.csv", "/in", True),
        ("sftp://localhost:22/in/a.csv", "", True),
        ("s3://127.0.0.1:9000/bucket/a.csv", "", True),
        ('postgresql:::1:5432/dw/"public"."t"', "", True),
        ('postgresql::5432/dw/"public"."t"', "", True),
        ('postgresql:7300000000000000001/dw/"public"."t"', "", False),
        ("sftp://files.example.com:22/in/a.csv", "", False),
        ("s3://bucket/a.csv", "", False),
    ],
)
def test_only_a_path_or_localhost_is_another_table_on_each_agent(key, path, is_its_own):
    keys = {Endpoint("dw", "", path=path, agent=agent).qualify(key) for agent in ("", "narrow", "wide")}

    assert (len(keys), key in keys) == (3 if is_its_own else 1, True)
