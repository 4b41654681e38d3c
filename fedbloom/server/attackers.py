"""What becomes of the replies of a simulation's attackers."""

from collections.abc import Collection, Iterable

from fedbloom.core.attacks import FORGERIES
from fedbloom.core.replies import Reply
from fedbloom.settings import Settings

Replies = Iterable[tuple[list[int], Reply]]


def forged(replies: Replies, attackers: Collection[int], settings: Settings) -> Replies:
    """Of replies that are each one client's. An attacker's loss is no part of the round's."""
    replies, own, honest = list(replies), list[Reply](), list[Reply]()
    for (client,), reply in replies:
        if reply.counts:
            (own if client in attackers else honest).append(reply)
    for reply in own:
        reply.loss_sum = 0.0
    if own and (forge := FORGERIES.get(settings.attack)):
        # Attackers who are alone in a cohort take their own updates for the honest ones.
        theirs, known = ([r.parts["update"] for r in side] for side in (own, honest or own))
        for reply, update in zip(own, forge(theirs, known, settings.attack_strength), strict=True):
            reply.parts["update"] = update
    return replies
