"""A node's side of messages that are sent again: it does the work of each one at most once."""

from collections.abc import Callable

from flwr.app import ConfigRecord, Context, Error, Message, MessageType, RecordDict

from fedmoo_app.flower.internals import CLIENT_APP_ERROR, upload_in_small_chunks
from fedmoo_app.records.site_config import is_site

# Group ids. A repeat's ends in the original's id, and a probe only asks whether the node is free.
REPEAT, PROBE = "repeat of ", "probe"
REPLY_LOST, RESTARTED = "its reply was lost on the way", "it restarted during the round"

_SEEN, _LAST_REPLY = "fedmoo-seen-messages", "fedmoo-last-reply-"
_MOST_SEEN = 16


def at_most_once(
    message: Message, context: Context, handle: Callable[[Message, Context], Message]
) -> Message:
    """A Flower mod. Work that a site has done has spent privacy budget and moved its state on.

    It keeps its last reply, unless that is large, and gives a repeat the same bytes.
    """
    group, state = message.metadata.group_id, context.state
    if group == PROBE:
        return Message(RecordDict(), reply_to=message)
    if not is_site(context.node_config):
        return handle(message, context)
    name = group.removeprefix(REPEAT) if group.startswith(REPEAT) else message.metadata.message_id
    seen = str(state.config_records.get(_SEEN, ConfigRecord()).get("ids", "")).split()
    kept = [key for key in state if key.startswith(_LAST_REPLY)]
    if group.startswith(REPEAT) and not seen and message.metadata.message_type != MessageType.QUERY:
        # A greeting precedes all work, so it has restarted, and may have done this work before.
        return Message(Error(CLIENT_APP_ERROR, RESTARTED), reply_to=message)
    if group.startswith(REPEAT) and name in seen:
        if not (kept and name == seen[-1]):
            return Message(Error(CLIENT_APP_ERROR, REPLY_LOST), reply_to=message)
        content = RecordDict({key.removeprefix(_LAST_REPLY): state[key] for key in kept})
        return Message(content, reply_to=message)
    state[_SEEN] = ConfigRecord({"ids": " ".join([*seen, name][-_MOST_SEEN:])})
    for key in kept:
        del state[key]
    upload_in_small_chunks()
    reply = handle(message, context)
    if reply.has_content() and not reply.content.array_records:
        state.update({_LAST_REPLY + key: record for key, record in reply.content.items()})
    return reply
