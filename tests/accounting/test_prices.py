import genai_prices
import pytest

from proxy import catalog
from proxy.accounting.prices import cost, prices_of
from proxy.compaction.policy import Model, Prices
from proxy.responses.reply import Usage

PRICES = Prices(input=10, output=40, cached=1, cache_write=12.5, long_context_above=200_000)


@pytest.mark.parametrize(
    ("usage", "dollars"),
    [
        (Usage(100_000), 1),
        (Usage(100_000, cached=90_000), 0.1 + 0.09),
        (Usage(100_000, cached=50_000, cache_write=40_000), 0.1 + 0.05 + 0.5),
        (Usage(0, output=10_000, reasoning=9000), 0.4),
        (Usage(200_000, output=10_000), 2 + 0.4),
        (Usage(200_001, cached=200_001, output=10_000), 0.400002 + 0.6),
    ],
)
def test_each_kind_of_token_has_its_price_and_a_long_input_reprices_all(usage, dollars):
    assert cost(PRICES, usage) == pytest.approx(dollars)


def test_cache_prices_default_to_the_input_price_but_may_be_zero():
    usage = Usage(1_000_000, cached=500_000, cache_write=250_000)
    assert cost(Prices(input=4, output=0), usage) == 4
    assert cost(Prices(input=4, output=0, cached=0, cache_write=0), usage) == 1


@pytest.mark.parametrize("model", ["gpt-5", "gpt-5.5", "gpt-5.6", "gpt-4.1", "o3", "claude-sonnet-4-5"])
@pytest.mark.parametrize("size", [10_000, 200_000, 200_001, 272_000, 272_001])
def test_catalogued_prices_agree_with_the_catalogs_own_calculator(model, size):
    theirs = genai_prices.Usage(
        input_tokens=size, cache_read_tokens=6000, cache_write_tokens=3000, output_tokens=700
    )
    expected = float(genai_prices.calc_price(theirs, model).total_price)
    assert cost(prices_of(model, {}), Usage(size, 6000, 3000, 700)) == pytest.approx(expected)


def test_the_operators_price_wins_and_other_settings_leave_the_catalogs():
    assert prices_of("gpt-5", {"gpt-5": Model(prices=PRICES)}) == PRICES
    assert (
        prices_of("gpt-5", {"gpt-5": Model(context_window=9000)}) == prices_of("openai/gpt-5", {}) != PRICES
    )


@pytest.mark.parametrize("model", ["", "/", "my-model", "gpt-5-my-finetune", "(.*", "x" * 10_000], ids=len)
def test_an_unknown_model_gets_no_invented_price_or_window(model):
    assert prices_of(model, {}) is None
    assert catalog.max_input(model) is None


def test_a_window_that_reserves_output_takes_less_input():
    assert catalog.max_input("gpt-5") == 272_000
    assert catalog.max_input("gpt-4o") == 128_000
