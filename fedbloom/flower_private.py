"""Every name that fedbloom takes from outside Flower's public API. A test holds that.

No message can be made until `TaskIdentity` is set, a Grid must have a `Run`, only a Grid gives a
message its id, and the SecAgg+ workflow finds its round and model under keys of its own.
"""

from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.server.workflow.constant import MAIN_CONFIGS_RECORD, MAIN_PARAMS_RECORD, Key
from flwr.supercore.run import Run as Run
from flwr.supercore.task_identity import TaskIdentity

SERVER = 1  # the node id of Flower's SuperLink


def begin_run() -> Run:
    TaskIdentity.task_id, TaskIdentity.run_id, TaskIdentity.node_id = 1, 1, SERVER
    return Run.create_empty(1)


def set_id(message: Message, message_id: str) -> None:
    vars(message.metadata)["_message_id"] = message_id


def workflow_state() -> RecordDict:
    first = ConfigRecord({Key.CURRENT_ROUND: 1})
    return RecordDict({MAIN_CONFIGS_RECORD: first, MAIN_PARAMS_RECORD: ArrayRecord()})
