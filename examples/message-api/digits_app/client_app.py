from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from digits_app.task import make_loader, make_model, train

app = ClientApp()


@app.train()
def fit(message: Message, context: Context) -> Message:
    model, loader = make_model(), make_loader(context.node_config)
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    loss = train(model, loader)
    metrics = MetricRecord({"num-examples": len(loader.dataset), "loss": loss})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)
