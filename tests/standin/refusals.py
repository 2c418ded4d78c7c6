"""The ways in which a request is turned down."""


def error_body(message, code=None, param=None, type="invalid_request_error"):
    return {"error": {"message": message, "type": type, "param": param, "code": code}}


class Refusal(Exception):
    """An error reply that is not held against the sender."""

    def __init__(self, message, *, status=400, code=None, param=None, body=None, headers=None):
        super().__init__(message)
        self.status = status
        self.body = error_body(message, code, param) if body is None else body
        self.headers = headers

    def record(self, call):
        call.status = self.status


class Rejection(Refusal):
    """The request broke a rule."""

    def record(self, call):
        super().record(call)
        call.rejection = str(self)


class Unsupported(Refusal):
    """The request used a feature that is switched off, which is how a sender finds that out."""

    def record(self, call):
        super().record(call)
        call.unsupported = True


def no_such_route(call):
    return Unsupported(f"Invalid URL ({call.method} {call.path})", status=404)
