"""A botocore client's credentials and event handlers."""

from typing import Any

from stoker.adapters.selftest import self_test

# Those that a request passes through.
_EVENTS = (
    *("provide-client-params", "before-parameter-build", "before-endpoint-resolution"),
    *("before-call", "request-created", "choose-signer", "before-sign", "before-send"),
    *("before-parse", "response-received", "needs-retry", "after-call", "after-call-error"),
)


@self_test("botocore", "its clients' credentials and handlers")
def client_test() -> bool:
    from botocore import client, hooks

    events = hooks.EventAliaser(hooks.HierarchicalEmitter())
    events.register("before-send.*", lambda **_: None)
    has_credentials = hasattr(client.BaseClient, "_get_credentials")
    return has_credentials and len(_handlers(events, "GetObject")) == 1


def credentials_of(client: Any) -> Any:
    client_test.require()
    return client._get_credentials()


def api_call_of(client: Any) -> Any:
    """The method that all of its operations go through, which tracers and mocks replace."""
    return type(client)._make_api_call


def handlers_of(client: Any, operation: str) -> list[Any]:
    client_test.require()
    return _handlers(client.meta.events, operation)


def _handlers(events: Any, operation: str) -> list[Any]:
    search = events._emitter._handlers.prefix_search
    return [handler for name in _EVENTS for handler in search(f"{name}.s3.{operation}")]
