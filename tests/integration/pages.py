"""What the tests of pi and opencode share: a workspace, and a tool call that both can run."""

from tests.standin.items import function_call

MODEL = "gpt-5.5"
# Whatever is not for loopback ends at a closed port.
DEAD_END = {"HTTPS_PROXY": "http://127.0.0.1:9", "HTTP_PROXY": "http://127.0.0.1:9", "NO_PROXY": "127.0.0.1"}


def workspace_in(folder):
    (workspace := folder / "workspace").mkdir(exist_ok=True)
    (workspace / "AGENTS.md").write_text("Read every page in order.\n")
    return workspace


def shell_page(number, repeats=500):
    """A call to the `bash` tool, whose output is about three tokens for each repeat."""
    command = f"printf 'page {number} %.0s' $(seq {repeats})"
    return function_call("bash", command=command, description="Print a page")
