"""A method: the parts that a run's rounds are made of, chosen by its settings in this one place."""

from fedbloom.method.plain import Method
from fedbloom.method.private import ExampleMethod, PrivateMethod
from fedbloom.settings import Settings

__all__ = ["Method", "method_for"]


def method_for(settings: Settings) -> Method:
    return {"": Method, "client": PrivateMethod, "example": ExampleMethod}[settings.level](settings)
