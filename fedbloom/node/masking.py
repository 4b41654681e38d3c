"""A node's side of secure aggregation. Between the stages, its part waits in Flower's context."""

from dataclasses import replace

from flwr.app import ConfigRecord, Context

from fedbloom import jobs
from fedbloom.core.replies import Reply
from fedbloom.errors import RefusalError
from fedbloom.privacy.masks import Identity, Party, Step

_PARTY, _PARTS = "fedbloom.party", "fedbloom.words"


def begin(party: Party, reply: Reply, context: Context, identity: Identity | None) -> Reply:
    """Keeps the reply's words back, and gives the party's public keys in their place."""
    step = party.advertise(reply.parts, identity)
    context.state[_PARTS] = jobs.record(reply.parts)
    _keep(party, context)
    return replace(reply, parts={}, notes={"masks": step.plain()})


def go_on(told: Step, context: Context, identity: Identity | None) -> Reply:
    if _PARTY not in context.state:
        raise RefusalError("This node has no part in that secure aggregation.")
    # It is put back only if the stage goes well, so a server has no second try.
    party = Party.model_validate_json(str(context.state.pop(_PARTY)["json"]))
    step, vector = Step(), {}
    if told.stage in ("share", "mask"):
        parts = {name: array.numpy() for name, array in context.state.array_records[_PARTS].items()}
        if told.stage == "share":
            step = party.share(told, parts, identity)
        else:
            vector = {"masked": party.masked(told, parts)}
            del context.state[_PARTS]
    elif told.stage == "confirm":
        step = party.confirm(told, identity)
    else:
        return Reply(notes={"masks": party.unmask(told, identity).plain()})
    _keep(party, context)
    return Reply(parts=vector, notes={"masks": step.plain()})


def _keep(party: Party, context: Context) -> None:
    context.state[_PARTY] = ConfigRecord({"json": party.model_dump_json()})
