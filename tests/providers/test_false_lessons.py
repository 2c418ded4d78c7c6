"""A refusal of one request must not shrink the other conversations of its tenant."""

import pytest

from tests.compaction.rig import assistant, dumped, image
from tests.standin import Fault, Provider
from tests.support.agent import post, user, words, worked_history
from tests.support.serving import local_proxy


def refusal(message, on="client"):
    return Fault("status", on=on, status=400, body={"error": {"message": message}})


@pytest.mark.parametrize(
    "message",
    [
        "messages.2.content.0.image.source: At least one of the image dimensions exceed 8000 pixels",
        "messages.1.content.0.tool_use.name: String should have at most 200 characters",
        "messages.4.content: List should have at most 3 entries",
        "The image data you provided does not represent a valid image. Please check your input.",
    ],
)
async def test_a_complaint_about_one_value_teaches_no_window(message):
    async with (
        Provider(window=128_000) as provider,
        local_proxy(provider.url, context_window=128_000) as proxy,
    ):
        provider.faults.append(refusal(message))
        assert (await post(proxy.url, input=worked_history(10))).status == 400
        assert (await post(proxy.url, input=worked_history(20, task="Another."))).action == "none"


async def test_the_provider_may_disprove_a_window_that_was_guessed_too_low():
    async with (
        Provider(window=128_000) as provider,
        local_proxy(provider.url, context_window=128_000) as proxy,
    ):
        provider.faults.append(refusal("The prompt is too long."))
        assert (await post(proxy.url, input=worked_history(10))).action == "compacted"
        assert (await post(proxy.url, instructions=words(9000), input="Hi")).status == 200


async def test_a_limit_of_the_summarizers_is_not_the_conversations():
    def pictures(name):
        shown = [
            {"role": "user", "content": [{"type": "input_text", "text": name}, image()]},
            assistant("Seen."),
        ]
        return [*shown * 6, user("Compare them.")]

    async with (
        Provider(window=128_000) as provider,
        local_proxy(provider.url, summary_model="m", strategy="summary") as proxy,
    ):
        provider.faults.append(refusal("At most 1 image(s) may be provided in one request.", on="side"))
        asked = await post(
            proxy.url, input=pictures("One") + worked_history(6), headers={"x-compaction": "now"}
        )
        await post(proxy.url, input=pictures("Two"))
    assert asked.action == "compacted" and dumped(provider.side_calls[-1].input).count("input_image") <= 1
    assert dumped(provider.client_calls[-1].input).count("input_image") == 6
